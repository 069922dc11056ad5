"""`jaxllm generate` and `jaxllm chat`."""

import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxllm.cli.common import AsJson, print_json, translate_setting_names
from jaxllm.cli.model_options import (
    ComputeDtype,
    DataOverrides,
    Encoding,
    ModelSource,
    Step,
    load_data_config,
)
from jaxllm.cli.plugins import Plugins
from jaxllm.errors import UserError

app = typer.Typer()

MaxTokens = Annotated[int, typer.Option(min=1, help="The maximum number of new tokens.")]
Temperature = Annotated[
    float | None, typer.Option(help="0 is greedy decoding. Default: the model's, or 0.8.")
]
TopK = Annotated[int | None, typer.Option(help="Sample from this many most probable tokens.")]
TopP = Annotated[
    float | None,
    typer.Option(help="Sample from the most probable tokens whose probabilities sum to this."),
]
RepetitionPenalty = Annotated[
    float | None, typer.Option(help="Above 1, makes tokens less likely once they have occurred.")
]
Seed = Annotated[int | None, typer.Option(help="Makes the output reproducible.")]
ToolSources = Annotated[
    list[str] | None,
    typer.Option("--tools", help="A JSON file of schemas, or module:function; may be repeated."),
]


@app.command()
def generate(
    source: ModelSource,
    prompt_text: Annotated[
        str | None, typer.Option("--prompt", help="The text to continue.")
    ] = None,
    input_path: Annotated[
        str | None,
        typer.Option("--file", help="Prompts: lines of text, or JSON Lines, CSV or Parquet."),
    ] = None,
    output_path: Annotated[
        Path | None, typer.Option("--out", help="A new JSON Lines file for the results of --file.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Skip the prompts whose results are already in --out.")
    ] = False,
    field: Annotated[
        str | None, typer.Option(help="The field of --file that contains the prompt.")
    ] = None,
    template: Annotated[
        str, typer.Option(help="A template in which each prompt replaces {text}.")
    ] = "{text}",
    chat: Annotated[
        bool, typer.Option("--chat", help="Send each prompt as a user message.")
    ] = False,
    tool_sources: ToolSources = None,
    max_tokens: MaxTokens = 128,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: RepetitionPenalty = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="A stop string or special token; may be repeated.")
    ] = None,
    seed: Seed = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Prompts per batch; by default what fits in memory.")
    ] = None,
    encoding: Encoding = "utf-8",
    overrides: DataOverrides = None,
    dtype: ComputeDtype = "auto",
    step: Step = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt, or each prompt in a file."""
    has_one_input = (prompt_text is None) != (input_path is None)
    if not has_one_input or (output_path and not input_path) or (resume and not output_path):
        raise UserError(
            "Pass either --prompt TEXT, or --file PROMPTS with an optional --out FILE and --resume."
        )
    from jaxllm.infer import bulk
    from jaxllm.infer.model import Options, load

    data_config = load_data_config(overrides, encoding)
    files = bulk.PromptFiles(input_path or "", field, template, chat, data_config)
    tools = _load_tools(tool_sources)
    options: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
        "stop": stop or (),
        "seed": seed,
        "batch_size": batch_size,
    }
    if prompt_text is not None:
        model = load(source, step, dtype)
        prompt = model.add_tools(files.build_prompt(prompt_text), tools)
        if as_json:
            (completion,) = model.complete([prompt], **options)
            result = {"text": completion.text, "tokens": completion.tokens}
            print_json(result | bulk.parse_message_field(model, prompt, completion))
        else:
            _print_chunks(model.stream(prompt, **options))
            print()
        return

    with translate_setting_names():
        start_index = bulk.prepare_output_file(output_path, files, resume) if output_path else 0
        prompt_count = files.count_prompts()
    model = load(source, step, dtype)
    parsed_options = Options(tools=tools, **options)
    records = bulk.complete_files(model, files, prompt_count, parsed_options, start_index)
    if output_path:
        bulk.write_records(output_path, records, append=resume)
    else:
        for record in records:
            print_json(record)


@app.command("chat")
def run_chat(
    source: ModelSource,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    tool_sources: ToolSources = None,
    max_tokens: MaxTokens = 512,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: Seed = None,
    dtype: ComputeDtype = "auto",
    step: Step = None,
    plugins: Plugins = None,
) -> None:
    """Chat with a model, one message per line. /reset clears the history; /exit or Ctrl-D ends."""
    from jaxllm.console import console, log_warning
    from jaxllm.infer.chat_session import ChatSession
    from jaxllm.infer.model import load

    tools = _load_tools(tool_sources)
    session = ChatSession(
        load(source, step, dtype),
        system,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        tools=tools,
    )
    input_prompt = "> " if sys.stdin.isatty() else ""
    with contextlib.suppress(EOFError):
        while (line := console.input(input_prompt).strip()) != "/exit":
            if line == "/reset":
                session.turns = []
            elif line:
                try:
                    _print_chunks(session.reply(line))
                except KeyboardInterrupt:
                    log_warning("Interrupted: this exchange is dropped from the history.")
                except UserError as error:
                    log_warning(str(error))
                print(flush=True)


def _load_tools(sources: list[str] | None) -> list[Any]:
    from jaxllm.text.chat.tools import open_tools

    return [tool for source in sources or () for tool in open_tools(source)]


def _print_chunks(chunks: Iterable[str]) -> None:
    for chunk in chunks:
        print(chunk, end="", flush=True)
