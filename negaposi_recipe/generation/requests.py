"""The inputs and outputs of generation."""

from dataclasses import dataclass, field
from typing import NamedTuple


class SamplingParams(NamedTuple):
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int = 0


@dataclass
class GenerationRequest:
    prompt: list[int]
    reference: list[int] = field(default_factory=list)  # a reply whose likelihood is computed too
    key: str = ""  # seeds sampling, so that the reply does not depend on its batch
    # Outputs:
    tokens: list[int] = field(default_factory=list)
    finished: bool = False  # ended by a stop token
    reference_nll: float = 0.0

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)
