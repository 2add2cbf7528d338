"""`forerun serve`: the OpenAI-compatible server."""

import logging
import os
import re
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, Literal

import typer

from forerun.chat.formats import ToolFormat
from forerun.chat.thoughts import ReasoningParser
from forerun.cli.flags import NO_MODEL, json_object, json_texts, settings_as_flags
from forerun.cli.help import GroupedHelp
from forerun.cli.options import KEY_VARIABLES
from forerun.cli.serve_models import Service, plan_service
from forerun.cli.terminal import printable
from forerun.cli.vllm_flags import translate
from forerun.config import EngineConfig
from forerun.errors import InputError
from forerun.server.access import Cors, Tls
from forerun.server.port import claim_port, is_loopback
from forerun.server.settings import ModelConfig, ServerConfig

_KEY_FLAG = re.compile("--api[-_]key")


class ServeCommand(GroupedHelp):
    """Also takes the command lines of `vllm serve`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, translate(args))
        may_be_a_key = ctx.params["more_models"] or (ctx.params["config_file"] and ctx.params["model"] != NO_MODEL)
        keys = ctx.params["api_key"] or ()
        further_keys = (word for before, word in pairwise(args) if word in keys and not _KEY_FLAG.fullmatch(before))
        if (may_be_a_key and keys and args[0].startswith("-")) or any(map(_could_be_a_model, further_keys)):
            raise InputError("A word here could be a model or a key. Name the models first, before any flag.")
        return rest

    def invoke(self, ctx: Any) -> None:
        """The callback, `serve`, checks the settings of one model. It is called for each, and then they are served."""
        assert self.callback
        host, port, settings, models = plan_service(self, ctx, self.callback)
        _log_with_times()
        with claim_port(host, port) as claimed:
            from forerun.server import lifecycle  # The web stack is slow to import, and other commands do without it.

            lifecycle.serve(_for_address(settings, host, is_loopback(claimed)), models, claimed)


@settings_as_flags(model=NO_MODEL)
def serve(
    config: EngineConfig,
    more_models: Annotated[
        list[str] | None, typer.Argument(metavar="[MORE]...", help="Further models. Each then loads on demand.")
    ] = None,
    config_file: Annotated[
        str | None,
        typer.Option(
            "--config",
            metavar="FILE",
            help="A YAML file whose keys are these flags. Its list `models` gives each model's own.",
        ),
    ] = None,
    lora_modules: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=PATH", help="Serve this LoRA adapter on MODEL too. May be repeated."),
    ] = None,
    memory_gb: Annotated[
        float | None,
        typer.Option(
            help="Most gigabytes for the server and all its models, within what is free; by default 0.9 of the "
            "device's memory. With several models, --gpu-memory-utilization sets it as a share."
        ),
    ] = None,
    idle_timeout: Annotated[
        float | None,
        typer.Option(
            help="Seconds after which an unused model is unloaded, or -1 for never. By default 300 with several "
            "models, and never with one. A model that is learning is in use."
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 admits other machines.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on; 0 picks a free one, which the log names.")
    ] = 8000,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(
            help="What requests call the model; by default MODEL. May be repeated: for one model, answers and "
            "metrics use the first name, and several models get one each, in order."
        ),
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Require this key, as a bearer token or in x-api-key; by default {' or '.join(KEY_VARIABLES)}. "
            "May be repeated."
        ),
    ] = None,
    one_user_per_key: Annotated[
        bool,
        typer.Option(
            "--one-user-per-key",
            help="Guess from all of a key's earlier answers, or from all if there is no key. It is faster, but lets "
            "those who share a key test guesses at each other's answers.",
        ),
    ] = False,
    max_queued_requests: Annotated[
        int,
        typer.Option(
            min=0,
            help="Most samples that wait beyond --max-num-seqs; more get HTTP 429. The limit on open files is raised "
            "to match, as far as the system allows.",
        ),
    ] = ServerConfig.max_queued_requests,
    max_n: Annotated[
        int, typer.Option(min=1, max=1024, help="The largest n of a request, up to 1024.")
    ] = ModelConfig.max_n,
    shutdown_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that open requests have to finish after SIGTERM.")
    ] = ServerConfig.shutdown_timeout,
    tool_call_parser: Annotated[
        ToolFormat | None, typer.Option(help="How the model writes tool calls; by default told from its template.")
    ] = None,
    reasoning_parser: Annotated[
        ReasoningParser | None,
        typer.Option(help="The format of the model's thoughts. By default it is told from the chat template."),
    ] = None,
    generation_config: Annotated[
        Literal["auto", "vllm"],
        typer.Option(help="auto takes sampling defaults from the model's generation_config.json; vllm takes none."),
    ] = "auto",
    override_generation_config: Annotated[
        str, typer.Option(metavar="JSON", help="Sampling defaults, over those of generation_config.json.")
    ] = "{}",
    default_chat_template_kwargs: Annotated[
        str, typer.Option(metavar="JSON", help="Variables for the chat template; a request's own come first.")
    ] = "{}",
    disable_uvicorn_access_log: Annotated[
        bool, typer.Option("--disable-uvicorn-access-log", help="Do not log a line for each request.")
    ] = False,
    root_path: Annotated[
        str,
        typer.Option(
            metavar="PATH",
            help="The prefix under which a proxy serves the routes, such as /llm. They answer with and without it.",
        ),
    ] = "",
    allowed_hosts: Annotated[
        str,
        typer.Option(
            metavar="JSON", help='A list of the names, besides localhost, that a request\'s Host may have, or ["*"].'
        ),
    ] = "[]",
    allowed_origins: Annotated[
        str,
        typer.Option(
            metavar="JSON", help='A list of the origins whose pages may call the server from a browser, or ["*"].'
        ),
    ] = "[]",
    allowed_methods: Annotated[
        str, typer.Option(metavar="JSON", help="The methods that those pages may use.")
    ] = '["*"]',
    allowed_headers: Annotated[
        str, typer.Option(metavar="JSON", help="The headers that those pages may send.")
    ] = '["*"]',
    allow_credentials: Annotated[
        bool, typer.Option("--allow-credentials", help="Let those pages send cookies.")
    ] = False,
    ssl_certfile: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Serve HTTPS with this certificate chain, in PEM. It is read at the start only."
        ),
    ] = None,
    ssl_keyfile: Annotated[
        str | None, typer.Option(metavar="FILE", help="The certificate's private key, without a passphrase.")
    ] = None,
    ssl_ca_certs: Annotated[
        str | None, typer.Option(metavar="FILE", help="The authorities that sign clients' certificates.")
    ] = None,
    ssl_cert_reqs: Annotated[
        int, typer.Option(min=0, max=2, help="A client's certificate is 0, not asked for; 1, optional; 2, required.")
    ] = 0,
) -> Service:
    """Serve models over OpenAI's and Anthropic's HTTP APIs."""
    settings = ServerConfig(
        api_keys=tuple(api_key or _key_in_environment()),
        max_queued_requests=max_queued_requests,
        memory_gb=memory_gb,
        shutdown_timeout=shutdown_timeout,
        access_log=not disable_uvicorn_access_log,
        root_path=root_path.rstrip("/"),
        allowed_hosts=json_texts("--allowed-hosts", allowed_hosts),
        cors=Cors(
            allow_origins=json_texts("--allowed-origins", allowed_origins),
            allow_methods=json_texts("--allowed-methods", allowed_methods),
            allow_headers=json_texts("--allowed-headers", allowed_headers),
            allow_credentials=allow_credentials,
        ),
        tls=Tls(certfile=ssl_certfile, keyfile=ssl_keyfile, ca_certs=ssl_ca_certs, cert_reqs=ssl_cert_reqs),
    )
    model = ModelConfig(
        names=tuple(served_model_name or [config.model]),
        engine=config.learning_by_default(shared=len(set(settings.api_keys)) > 1),
        idle_timeout=idle_timeout,
        max_n=max_n,
        one_user_per_key=one_user_per_key,
        tool_format=tool_call_parser,
        reasoning_parser=reasoning_parser,
        use_generation_config=generation_config == "auto",
        override_generation_config=json_object("--override-generation-config", override_generation_config),
        default_chat_template_kwargs=json_object("--default-chat-template-kwargs", default_chat_template_kwargs),
    )
    return Service(host, port, settings, [model])


class _Formatter(logging.Formatter):
    default_msec_format = "%s.%03d"

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _log_with_times() -> None:
    """In place of the terminal's notices, which `prepare_terminal` takes away again in any case."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("forerun").handlers = [handler]


def _could_be_a_model(word: str) -> bool:
    """No key in base64 or hexadecimal has both a slash and a hyphen, as nearly every hub id does."""
    return ("/" in word and "-" in word) or os.path.exists(word)


def _key_in_environment() -> list[str]:
    """A variable that is set but empty was meant to hold a key, so it never leaves the server open."""
    given = {name: os.environ[name] for name in KEY_VARIABLES if name in os.environ}
    keys = [key for key in given.values() if key]
    if given and not keys:
        raise InputError(f"{next(iter(given))} is set, but empty. Give it a key, or unset it to serve without one.")
    return keys[:1]


def _for_address(settings: ServerConfig, host: str, on_loopback: bool) -> ServerConfig:
    """Where hosts are checked, the name that --host gives is one of the server's own."""
    settings = replace(settings, on_loopback=on_loopback)
    if settings.checks_hosts and ":" not in host:
        return replace(settings, allowed_hosts=(*settings.allowed_hosts, host))
    return settings
