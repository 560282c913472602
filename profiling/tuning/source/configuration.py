"""The settings that a script takes from outside its code: its command line, and YAML, JSON and TOML files."""

import contextlib
import copy
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import yaml

from dsource.profiling.tuning.source.document import MAX_BYTES
from dsource.profiling.tuning.source.operations import CannotWrite
from dsource.profiling.tuning.source.patch import FileChange


@dataclass(frozen=True)
class _Entry:
    file: str
    path: tuple[str, ...]  # of its keys
    value: object
    span: tuple[int, int] | None = None  # of its text, if that is a plain value which nothing else refers to

    def __str__(self) -> str:
        return f"`{'.'.join(self.path)}` in {Path(self.file).name}"


class Configuration:
    """`files` are those that the script read, and `arguments` its command line."""

    def __init__(self, files: Iterable[str] = (), arguments: Sequence[str] = ()) -> None:
        self._arguments = arguments
        self._originals: dict[str, bytes] = {}
        for file in map(os.path.realpath, files):
            with contextlib.suppress(OSError):
                if Path(file).stat().st_size <= MAX_BYTES:
                    self._originals[file] = Path(file).read_bytes()
        self._contents = dict(self._originals)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._contents = dict(self._contents)
        return twin

    def set(self, keys: Sequence[str], present: object, value: object, *, hint: str) -> bool:
        """Give the setting a new value, and return True, if a file has it under one of the keys.

        `hint` is the code that reads it, by which sections are told apart.

        Raises:
            CannotWrite: If it comes from the command line, or from a file that only the user can edit.
        """
        for key in keys:
            flag = re.compile(rf"[-+]*([\w.]+\.)?{key.replace('_', '[-_]')}(?==|$)")
            for match in filter(None, map(flag.match, self._arguments)):
                raise CannotWrite(f"`{match[0]}` is given on the command line, so set it to {value} there.")
        entries = [entry for file in self._contents for entry in self._entries(file, keys) if entry.value == present]
        if not entries:
            return False
        words = set(re.findall(r"\w+", hint))
        best = max(len(words.intersection(entry.path)) for entry in entries)
        entries = [entry for entry in entries if len(words.intersection(entry.path)) == best]
        entry = entries[0]
        if len(entries) > 1 or entry.span is None or not isinstance(value, int):
            raise CannotWrite(f"The value comes from a configuration. Set {' or '.join(map(str, entries))} to {value}.")
        text, (start, end) = self._contents[entry.file].decode(), entry.span
        self._contents[entry.file] = (text[:start] + json.dumps(value) + text[end:]).encode()
        return True

    def changes(self) -> list[FileChange]:
        pairs = [(file, before, self._contents[file]) for file, before in sorted(self._originals.items())]
        return [FileChange(file, before, after, "utf-8") for file, before, after in pairs if before != after]

    def _entries(self, file: str, keys: Sequence[str]) -> list[_Entry]:
        content = self._contents[file]
        if not any(key.encode() in content for key in keys):
            return []
        try:
            text = content.decode()
            if file.endswith(".toml"):
                entries = list(_in_table(file, tomllib.loads(text), ()))
            else:  # JSON is YAML too.
                entries = list(_in_yaml(file, text))
        except (ValueError, yaml.YAMLError, RecursionError):
            return []
        return [entry for entry in entries if entry.path[-1] in keys]


def _in_table(file: str, table: Mapping[str, object], path: tuple[str, ...]) -> Iterator[_Entry]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _in_table(file, value, (*path, key))
        else:
            yield _Entry(file, (*path, key), value)


def _in_yaml(file: str, text: str) -> Iterator[_Entry]:
    pending = [(root, tuple[str, ...](), True) for root in yaml.compose_all(text, yaml.SafeLoader)]
    seen = set()
    for node, path, is_own in pending:
        start, end = node.start_mark.index, node.end_mark.index
        is_own = is_own and text[start : start + 1] != "&"  # What has an anchor is used elsewhere too.
        if isinstance(node, yaml.MappingNode) and node not in seen:
            seen.add(node)
            pending += [(value, (*path, str(key.value)), is_own) for key, value in node.value]
        elif isinstance(node, yaml.ScalarNode) and path and node.tag.endswith((":int", ":bool")):
            is_plain = is_own and text[start:end] == node.value and f"{path[-1]}}}" not in text
            yield _Entry(file, path, yaml.safe_load(node.value), (start, end) if is_plain else None)
