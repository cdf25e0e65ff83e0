"""Reads conversations as people save them, into the messages that a chat template takes."""

import json
from typing import Any

from megatron.trainer.data.corpus import Corpus, half_character, no_key, shown
from megatron.trainer.data.records import Broken

MOST_MESSAGES = 2000
_SPELLINGS = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt chatgpt bot model",
    "tool": "tool function observation ipython",
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_SHARE_GPT = {"from": "role", "value": "content"}
_EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'

Message = dict[str, Any]


class Unusable(Exception):
    """Its arguments are those of a `Broken`."""


class ChatCorpus(Corpus):
    """A record's one part is JSON with its `messages` and its `tools`. An answer has a `weight` of 0 or 1."""

    def parts(self, record: Any) -> list[list[str]] | Broken:
        (key,) = self.config.json_keys
        if not isinstance(record, dict):
            return Broken(
                f'the record is {shown(record)}, but --chat needs JSON such as {{"{key}": {_EXAMPLE}}}'
            )
        if key not in record:
            return no_key(key, record)
        if not record[key]:
            return [[]]
        try:
            conversation = {"messages": _messages(record, key), "tools": _tools(record.get("tools"))}
        except Unusable as fault:
            return Broken(*fault.args)
        text = json.dumps(conversation, ensure_ascii=False, default=str)
        if len(text) > self.config.max_record_mb << 20:
            return Broken(
                f"{key!r} is over {self.config.max_record_mb} MB; split it, or raise --max-record-mb"
            )
        return half_character(key, text) or [[text]]

    def columns(self, present: list[str]) -> list[str]:
        return [*super().columns(present), *(name for name in ("system", "tools") if name in present)]


def _messages(record: dict[str, Any], key: str) -> list[Message]:
    if not isinstance(record[key], list):
        raise Unusable(f"{key!r} is {shown(record[key])}, but --chat needs a list such as {_EXAMPLE}")
    if len(record[key]) > MOST_MESSAGES:
        raise Unusable(f"the conversation has over {MOST_MESSAGES:,} messages; split it")
    messages = [_message(message, number) for number, message in enumerate(record[key], 1)]
    if isinstance(system := record.get("system"), str) and system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    if not any(m.get("weight") and (m["content"].strip() or m.get("tool_calls")) for m in messages):
        raise Unusable(
            "the conversation has no assistant turn to learn from; add its answer, or remove it",
            "with no assistant turn",
        )
    return messages


def _message(given: Any, number: int) -> Message:
    fields = given.items() if isinstance(given, dict) else ()
    # Parquet gives each message the fields of all the others, as nulls.
    message = {_SHARE_GPT.get(k.lower(), k.lower()): value for k, value in fields if value is not None}
    if "role" not in message or not message.keys() & {"content", "tool_calls"}:
        raise Unusable(f"message {number} is {shown(given)}; it needs role and content, or from and value")
    if (role := _ROLES.get(str(message["role"]).strip().lower())) is None:
        raise Unusable(
            f"message {number} has the unknown role {shown(message['role'])}; use one of {', '.join(_SPELLINGS)}",
            "with an unknown role",
        )
    content = message.get("content", "")
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise Unusable(f"message {number} holds {shown(content)}, which is not text; give it as a string")
    weight = message.pop("weight", 1)
    if role == "assistant" and weight not in (0, 1):
        raise Unusable(f"message {number} has the weight {shown(weight)}; give 1 to train on it, or 0 not to")
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    return message | {"role": role, "content": content} | ({"weight": weight} if role == "assistant" else {})


def _tools(given: Any) -> list[Any] | None:
    try:
        tools = json.loads(given) if given and isinstance(given, str) else given
    except (ValueError, RecursionError):
        tools = given
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise Unusable(f"'tools' is {shown(given)}; it must be a list of JSON schemas")
    return tools or None
