# The paper's proposal on GPT-2 medium.
extends: ours
base_model: openai-community/gpt2-medium
