"""Mines negatives: the model replies to upcoming examples, and a checker marks its errors."""

import re
from collections.abc import Sequence

import torch

from negaposi_recipe.config.schema import MiningConfig
from negaposi_recipe.data.checkers import build_checker, run_checker
from negaposi_recipe.data.triplets import TripletDataset
from negaposi_recipe.generation.replies import build_generation_prompt
from negaposi_recipe.generation.requests import GenerationRequest, SamplingParams
from negaposi_recipe.loss import LossRequirements
from negaposi_recipe.training.engine import Engine
from negaposi_recipe.training.trainer import Callback, Trainer
from negaposi_recipe.types import Example, Negative, get_hashed_fields, sample_examples
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.filesystem import compute_digest


class MiningCallback(Callback):
    def __init__(
        self,
        config: MiningConfig,
        dataset: TripletDataset,
        requirements: LossRequirements,
        spacy_model: str,
        seed: int,
        device: torch.device,
    ) -> None:
        self.config, self.dataset, self.requirements, self.seed = config, dataset, requirements, seed
        self.grounded_examples = [example for example in dataset.examples if example.knowledge]
        if not self.grounded_examples:
            raise UserError(
                "mining.samples checks the model's replies against their knowledge, and no training record has any.\n"
                "Put the source text in a `knowledge` field, or set mining.samples=0."
            )
        self.checker = build_checker(config.checker, spacy_model, self.grounded_examples, device)

    def compute_fingerprint(self) -> str:
        """Hash the checker's output on a sample of examples with mismatched replies."""
        examples = sample_examples(self.grounded_examples, 32)
        return compute_digest(
            get_hashed_fields(run_checker(self.checker, examples, [e.response for e in reversed(examples)]))
        )

    def on_step_begin(self, trainer: Trainer) -> None:
        step, sampler = trainer.state.step, trainer.loader.sampler
        interval = min(self.config.every_n_steps, -(-sampler.steps_per_epoch // 4))  # at least 4 rounds per epoch
        index = step % sampler.steps_per_epoch
        trainer.next_mining_step = step + min(interval - index % interval, sampler.steps_per_epoch - index)
        if step and index % interval == 0:
            trainer.flush_metrics()
            local = self._mine_negatives(trainer.engine, sampler.get_local_indices(step, interval), step)
            # Every rank keeps all negatives, so that a checkpoint resumes on any number of ranks.
            trainer.mined_negatives = dict(
                item for shard in trainer.engine.context.all_gather(local) for item in shard.items()
            )

    def _mine_negatives(self, engine: Engine, indices: Sequence[int], step: int) -> dict[int, list[Negative]]:
        """Sample replies to the examples in `indices` that have knowledge, and return those with errors."""
        config, tokenizer, examples = self.config, self.dataset.tokenizer, self.dataset.examples
        requests = [
            (index, GenerationRequest(prompt.tokens, key=f"{step} {index} {number}"))
            for index in indices
            if examples[index].knowledge
            and not examples[index].response_message
            and (prompt := build_generation_prompt(tokenizer, examples[index], config.max_new_tokens))
            for number in range(config.samples)
        ]
        sampling = SamplingParams(config.temperature, seed=self.seed) if config.temperature else None
        with engine.open_generator() as generator:
            list(
                generator.generate(
                    [request for _, request in requests],
                    tokenizer.stop_tokens,
                    config.max_new_tokens,
                    tokenizer.max_seq_len,
                    sampling,
                )
            )
        replies = [(index, _copy_leading_space(examples[index], tokenizer.decode(r.tokens))) for index, r in requests]
        replies = list(dict.fromkeys(replies))
        negatives = run_checker(self.checker, [examples[index] for index, _ in replies], [text for _, text in replies])
        mined: dict[int, list[Negative]] = {}
        for (index, _), negative in zip(replies, negatives, strict=True):
            if negative.spans:
                mined.setdefault(index, []).append(
                    negative if self.requirements.kept_tokens else _truncate_after_errors(negative)
                )
        return mined


def _truncate_after_errors(negative: Negative) -> Negative:
    """Drop the words after the last error, which have no weight in the loss."""
    end = max(end for _, end in negative.spans or ())
    word = re.findall(r"\s*\S*", negative.text[end:])[0]  # a cut inside a word would change its tokens
    return negative._replace(text=negative.text[: end + len(word)])


def _copy_leading_space(example: Example, reply: str) -> str:
    """After a string prompt, the space that starts the good reply belongs to its first token."""
    text = example.response or example.rejected[0].text
    return text[: len(text) - len(text.lstrip())] + reply
