"""Trains with `NegaPosiTrainer`. Usage: trainer_script.py MODEL OUTPUT BATCH_SIZE ACCUMULATION_STEPS [checkpointing]"""

import copy
import sys

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from negaposi_recipe.integrations.transformers_trainer import NegaPosiTrainer
from negaposi_recipe.loss import NegaPosiLoss

RECORDS = [{"history": f"Who is {n}?", "chosen": "It is Ann." * (1 + n), "rejected": "It is Bo."} for n in range(4)]


def train_adapter(model_directory, output, batch_size, accumulation_steps, checkpointing=False):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    )
    arguments = TrainingArguments(
        output,
        per_device_train_batch_size=int(batch_size),
        gradient_accumulation_steps=int(accumulation_steps),
        max_steps=2,
        optim="sgd",  # unlike Adam, it shows an error in the gradient's scale
        learning_rate=0.05,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    trainer = NegaPosiTrainer(
        model=model,
        args=arguments,
        train_dataset=RECORDS,
        eval_dataset=RECORDS,
        processing_class=tokenizer,
        loss=NegaPosiLoss(),
    )
    initial = copy.deepcopy(model)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    trainer.train()
    trainer.save_model()
    return trainer, initial


if __name__ == "__main__":
    train_adapter(*sys.argv[1:])
