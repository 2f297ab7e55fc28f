"""Hypothesis strategies for batches."""

from hypothesis import strategies as st

from negaposi_recipe.types import Negative, Prompt, TokenizedNegative, Triplet

# With only three distinct tokens, sequences share prefixes both within and across triplets.
token_lists = st.lists(st.integers(0, 2), min_size=1, max_size=12)
_negatives = token_lists.flatmap(
    lambda tokens: st.builds(
        TokenizedNegative,
        st.just(tokens),
        st.lists(st.booleans(), min_size=len(tokens), max_size=len(tokens)),
        st.just(Negative("")),
        st.none(),
    )
)
_prompts = st.builds(Prompt, st.just(""), token_lists, st.just(()), st.just(False))
triplet_lists = st.lists(
    st.builds(Triplet, _prompts, token_lists, st.lists(_negatives, max_size=3), st.just(())), min_size=1, max_size=5
)
