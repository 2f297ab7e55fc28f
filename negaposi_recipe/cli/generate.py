"""`negaposi generate`."""

import contextlib
import json
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from negaposi_recipe.cli.model_source import open_model_source
from negaposi_recipe.data.options import ReadOptions
from negaposi_recipe.data.sources import read_example_file
from negaposi_recipe.generation.fallback import build_generator
from negaposi_recipe.generation.replies import generate_replies
from negaposi_recipe.generation.requests import SamplingParams
from negaposi_recipe.models.loading import load_for_generation
from negaposi_recipe.types import Example, build_history
from negaposi_recipe.utils.device import configure_allocator, resolve_device
from negaposi_recipe.utils.filesystem import require_new_path, write_jsonl
from negaposi_recipe.utils.logging import log_info, print_result


def run_generate(arguments: Namespace) -> None:
    output = arguments.output and require_new_path(arguments.output)
    config, directory, tokenizer = open_model_source(arguments.run, arguments.overrides)
    examples = arguments.input and read_example_file(
        arguments.input, ReadOptions.from_config(config), require_replies=False
    )
    configure_allocator()
    model = load_for_generation(config, directory, resolve_device(config.device))
    generator = build_generator(model, bool(config.cuda_graphs))
    sampling = None
    if arguments.sample or arguments.temperature or arguments.top_p:
        sampling = SamplingParams(arguments.temperature or 1.0, arguments.top_p or 1.0, arguments.seed)
    max_new_tokens = arguments.max_new_tokens or config.eval.max_new_tokens

    if examples:
        examples = [example._replace(knowledge=example.knowledge or arguments.knowledge) for example in examples]
        records = generate_replies(generator, tokenizer, examples, max_new_tokens, sampling)
    else:
        records = _run_chat(
            lambda turn: generate_replies(generator, tokenizer, [turn], max_new_tokens, sampling, None)[0],
            arguments.knowledge,
        )
    if output:
        write_jsonl(output, records)
        log_info(f"Wrote {len(records):,} replies to {output}.")
    elif examples:
        for record in records:
            print(json.dumps(record))  # ASCII-escaped, so safe in any terminal


def _run_chat(get_reply: Callable[[Example], dict[str, Any]], knowledge: str) -> list[dict[str, Any]]:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing)
        log_info("/knowledge TEXT sets the knowledge, /reset starts again, /quit or Ctrl-D leaves.")
    history: list[str] = []
    records: list[dict[str, Any]] = []
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return records
        command, _, rest = line.partition(" ")
        if command == "/quit":
            return records
        if command == "/knowledge":
            knowledge = rest.strip()
        elif command == "/reset":
            history.clear()
        elif line:
            records.append(
                get_reply(Example(str(len(records) + 1), "chat", "", build_history([*history, line]), None, knowledge))
            )
            history += [line, records[-1]["prediction"]]
            print_result(history[-1])
