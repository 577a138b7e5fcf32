"""Convert objects to and from the skops file format.

A file is a zip archive of `schema.json`, the arrays that it refers to, and a checksum. The schema is a tree
of JSON nodes, each of which names a loader and a type. skops itself could read it, but importing skops takes
longer than predicting on a table.
"""

import hashlib
import io
import json
import zipfile
from collections import OrderedDict, defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ..files.filesystem import write_atomically
from ..learners.steps import is_lale
from ..utils.sklearn_private import ROW_STORING_PREFIXES, get_class_path
from .migrations import migrate_class_path, migrate_state
from .stored_types import ALLOWLIST, KEY_TYPES, get_state, restore_object

SCHEMA, CHECKSUM = "schema.json", "sha256.txt"
_MAX_BYTE_COUNT = 2 * 1024**3
_SKOPS_HEADER = {"protocol": 2, "_skops_version": "0.16.0"}
_JSON_TYPES = (type(None), bool, int, float, str)
_COLLECTION_LOADERS: dict[type, str] = {list: "ListNode", tuple: "TupleNode", set: "SetNode"}

type Members = dict[str, bytes]


def write_archive(members: Members, path: Path) -> None:
    _check_size(sum(map(len, members.values())))
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, data in (members | {CHECKSUM: compute_checksum(members)}).items():
            # A new ZipInfo has a fixed date, which makes the output reproducible.
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, compresslevel=1)


def read_archive(path: Path) -> Members:
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
        return {name: archive.read(name) for name in archive.namelist()}


def compute_checksum(members: Members) -> bytes:
    """Hash each member. This detects accidental changes; it is not a signature."""
    names = sorted(set(members) - {CHECKSUM})
    return "".join(f"{hashlib.sha256(members[name]).hexdigest()}  {name}\n" for name in names).encode()


def _check_size(byte_count: int) -> None:
    if byte_count > _MAX_BYTE_COUNT:
        raise ValueError("A model file may hold at most 2 GB. Use fewer or smaller trees.")


class UnsupportedObjectError(ValueError):
    """The model contains an object that a model file cannot store."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"{reason} Use one of the default learners, or store the model with pickle, "
            "which is unsafe to share."
        )


class NodeWriter:
    """Encode one object graph. Afterwards, `objects` lists the class instances in it."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self._node_ids: dict[int, int] = {}
        self._members: Members = {}

    def build_members(self, content: dict) -> Members:
        schema = self._encode_value(content) | _SKOPS_HEADER
        return {SCHEMA: json.dumps(schema).encode(), **self._members}

    def _encode_value(self, value: Any) -> dict:
        cls = _get_stored_class(value)
        if isinstance(value, type):
            return _make_node("TypeNode", value)
        if cls in _JSON_TYPES or (cls is list and all(type(item) in _JSON_TYPES for item in value)):
            return _make_node("JsonNode", str, content=json.dumps(value), is_json=True)
        if cls in _COLLECTION_LOADERS:
            items = sorted(value, key=repr) if cls is set else value
            return _make_node(_COLLECTION_LOADERS[cls], cls, content=list(map(self._encode_value, items)))
        if cls in (dict, OrderedDict):
            return self._encode_dict(value)
        if cls is defaultdict:
            content = {
                "main": self._encode_dict(dict(value)),
                "default_factory": self._encode_value(value.default_factory),
            }
            return _make_node("DefaultDictNode", cls, content=content)
        if cls is slice:
            bounds = {name: np.asarray(getattr(value, name)).item() for name in ("start", "stop", "step")}
            return _make_node("SliceNode", cls, content=bounds)
        if cls is bytes:
            return _make_node("BytesNode", cls, file=self._add_member("bin", value))
        if isinstance(value, np.ndarray | np.generic):
            return self._encode_array(value)
        if isinstance(value, np.dtype):
            return _make_node("DTypeNode", np.dtype, content=self._encode_array(np.empty(0, value)))
        if cls is np.random.RandomState:
            state = value.get_state(legacy=False)
            return _make_node("RandomStateNode", cls, content=self._encode_value(state))
        return self._encode_object(value)

    def _encode_dict(self, mapping: dict) -> dict:
        if invalid_keys := [
            key for key in mapping if get_class_path(_get_stored_class(key)) not in KEY_TYPES
        ]:
            raise UnsupportedObjectError(f"A model file cannot store the dict key {invalid_keys[0]!r}.")
        content = {_format_key(key): self._encode_value(value) for key, value in mapping.items()}
        if len(content) < len(mapping):
            raise UnsupportedObjectError(f"A model file cannot distinguish the keys {list(mapping)}.")
        type_nodes = [_make_node("TypeNode", _get_stored_class(key)) for key in mapping]
        key_types = _make_node("ListNode", list, content=type_nodes)
        return _make_node("DictNode", type(mapping), content=content, key_types=key_types)

    def _encode_array(self, array: Any) -> dict:
        node = _make_node("NdArrayNode", type(array))
        if array.dtype == object:
            content = list(map(self._encode_value, array.tolist()))
            return node | {"type": "json", "content": content, "shape": self._encode_value(array.shape)}
        buffer = io.BytesIO()
        np.save(buffer, array, allow_pickle=False)
        return node | {"type": "numpy", "file": self._add_member("npy", buffer.getvalue())}

    def _encode_object(self, instance: Any) -> dict:
        if is_lale(instance):
            raise UnsupportedObjectError(
                f"A model file cannot store {instance.name()}, which exists only in Lale."
            )
        node = _make_node("ObjectNode", _get_stored_class(instance))
        if id(instance) in self._node_ids:  # A shared object's content is stored once.
            return node | {"__id__": self._node_ids[id(instance)]}
        self.objects.append(instance)
        node["__id__"] = self._node_ids[id(instance)] = len(self.objects)
        return node | {"content": self._encode_dict(get_state(_get_node_path(node), instance))}

    def _add_member(self, extension: str, data: bytes) -> str:
        name = f"{len(self._members)}.{extension}"
        self._members[name] = data
        return name


def _make_node(loader: str, cls: Any, **fields: Any) -> dict:
    class_path = get_class_path(cls)
    if class_path.startswith(ROW_STORING_PREFIXES):
        raise UnsupportedObjectError(f"{cls.__name__} holds training rows, which a model file must not.")
    if class_path not in ALLOWLIST[loader]:
        raise UnsupportedObjectError(
            f"A model file cannot store {class_path}: not on the allowlist of types."
        )
    return {"__loader__": loader, "__module__": cls.__module__, "__class__": cls.__name__, **fields}


def _get_stored_class(instance: Any) -> Any:
    """Return the base of a class that only adapts it to Lale, or a function itself, to name it in errors."""
    if callable(instance) and hasattr(instance, "__name__") and hasattr(instance, "__module__"):
        return instance
    return next(
        cls for cls in type(instance).__mro__ if not cls.__module__.startswith("lale_orbis.operators")
    )


def _format_key(key: Any) -> str:
    """Return text that the key's type converts back to the key. For False, that is the empty string."""
    return "" if isinstance(key, bool | np.bool_) and not key else str(key)


def parse_schema(members: Members) -> tuple[Any, list[tuple[str, str]]]:
    """Return the tree of nodes, and their loaders and class paths from the root down. Import nothing."""
    node_types = []

    def record_type(node: dict) -> dict:
        if isinstance(loader := node.get("__loader__"), str):
            node_types.append((loader, _get_node_path(node)))
        return node

    schema = json.loads(members[SCHEMA], object_hook=record_type)
    return schema, list(dict.fromkeys(reversed(node_types)))


def list_disallowed_types(node_types: list[tuple[str, str]], version: int) -> list[str]:
    """List the class paths that are not on their loader's allowlist after migration from `version`."""
    return [
        class_path
        for loader, class_path in node_types
        if migrate_class_path(class_path, version) not in ALLOWLIST.get(loader, ())
    ]


class NodeReader:
    """Decode the nodes of one file of format `version`."""

    def __init__(self, members: Members, version: int) -> None:
        self._members = members
        self._version = version
        self._objects: dict[int, Any] = {}

    def decode_node(self, node: dict) -> Any:
        class_path = migrate_class_path(_get_node_path(node), self._version)
        if class_path not in ALLOWLIST[node["__loader__"]]:
            raise ValueError(f"{class_path} is not on the allowlist")
        module_name, _, class_name = class_path.rpartition(".")
        cls, content = getattr(import_module(module_name), class_name), node.get("content", {})
        match node["__loader__"]:
            case "JsonNode":
                return json.loads(content)
            case "ListNode" | "TupleNode" | "SetNode":
                return cls(map(self.decode_node, content))
            case "DictNode":
                key_types = self.decode_node(node["key_types"])
                keys = [key_type(text) for key_type, text in zip(key_types, content, strict=True)]
                return cls(zip(keys, map(self.decode_node, content.values()), strict=True))
            case "DefaultDictNode":
                return cls(self.decode_node(content["default_factory"]), self.decode_node(content["main"]))
            case "SliceNode":
                return slice(content["start"], content["stop"], content["step"])
            case "BytesNode":
                return self._members[node["file"]]
            case "NdArrayNode":
                array = self._decode_array(node)
                return array if cls is np.ndarray else array[()]
            case "DTypeNode":
                return self.decode_node(content).dtype
            case "RandomStateNode":
                random_state = cls()
                random_state.set_state(self.decode_node(content))
                return random_state
            case "TypeNode":
                return cls
            case _:
                if node["__id__"] not in self._objects:
                    state = migrate_state(_get_node_path(node), self.decode_node(content), self._version)
                    self._objects[node["__id__"]] = restore_object(class_path, cls, state)
                return self._objects[node["__id__"]]

    def _decode_array(self, node: dict) -> np.ndarray:
        if node["type"] == "numpy":
            return np.lib.format.read_array(io.BytesIO(self._members[node["file"]]), allow_pickle=False)
        items = list(map(self.decode_node, node["content"]))
        if len(self.decode_node(node["shape"])) == 1:
            return np.fromiter(items, dtype=object, count=len(items))
        return np.array(items, dtype=object)


def _get_node_path(node: dict) -> str:
    return f"{node['__module__']}.{node['__class__']}"
