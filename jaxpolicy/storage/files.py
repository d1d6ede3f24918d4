"""Any pytree of arrays as one NumPy file, by field name."""

import dataclasses
import os
import zipfile
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.storage.format_1 import from_positions

T = TypeVar("T")
FORMAT = 2
_FORMAT_KEY = "jaxpolicy format"


def save(path: str | os.PathLike, tree: Any) -> None:
    """Store a policy, a summary, a model, a learner's state or any other pytree of arrays.

    The file is NumPy's `.npz`, with one array per field, such as `K` or `best_policy.K`, and the
    number of its format. It takes an older file's place only once it is complete.
    """
    arrays = {name: _to_numpy(name, leaf) for name, leaf in _leaves(tree) + _settings(tree)}
    unfinished = Path(f"{os.fspath(path)}.unfinished")
    with unfinished.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays, **{_FORMAT_KEY: np.array(FORMAT)})
    unfinished.replace(path)


def load(path: str | os.PathLike, like: T) -> T:
    """Open what `save` stored, or what an earlier release's recipes did.

    Args:
        like: A pytree with the same fields and shapes, such as `learner.init(policy)` or the result
            of `jax.eval_shape`. Its values are ignored, and the result has its dtypes.
    """
    try:
        with open(path, "rb") as file:
            stored = dict(np.lib.npyio.NpzFile(file))
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not a complete .npz file.") from error
    version = int(stored.pop(_FORMAT_KEY, 1))
    if version > FORMAT:
        raise ValueError(f"{path} has format {version}. Upgrade jaxpolicy to open it.")
    wanted = _leaves(like)
    if version == 1 and "arr_0" in stored:
        found = from_positions([stored[f"arr_{i}"] for i in range(len(stored))], like)
        stored = dict(_leaves(found))
    for name, setting in _settings(like):
        if not np.array_equal(found := stored.pop(name, setting), setting):
            raise ValueError(f"{path} has `{name}` = {found}, but `like` has {setting}.")
    if odd := sorted(stored.keys() ^ dict(wanted).keys()):
        raise ValueError(
            f"{path} does not have the fields of `like`: only one of them has {', '.join(odd[:4])}"
            f"{' and more' if odd[4:] else ''}. Build `like` as the stored object was built."
        )
    return jax.tree.structure(like).unflatten(
        _restored(name, stored[name], leaf) for name, leaf in wanted
    )


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path).removeprefix(".") or "value"


def _leaves(tree: Any) -> list[tuple[str, Any]]:
    return [(_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def _settings(tree: Any, prefix: tuple = ()) -> list[tuple[str, Any]]:
    """The static fields, such as a model's `angles`, without which its arrays would mislead."""
    found = []
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=dataclasses.is_dataclass):
        ours = dataclasses.is_dataclass(node) and type(node).__module__.startswith("jaxpolicy.")
        for field in dataclasses.fields(node) if ours else ():
            where, value = (*prefix, *path, f".{field.name}"), getattr(node, field.name)
            static = field.metadata.get("static")
            found += [(_name(where), value)] if static else _settings(value, where)
    return found


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _to_numpy(name: str, leaf: Any) -> np.ndarray:
    array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
    if array.dtype == object:
        raise TypeError(f"`{name}` is a {type(leaf).__name__}, and only arrays can be saved.")
    # NumPy's files have no bfloat16, and float32 holds it exactly.
    return array.astype(np.float32) if array.dtype.kind == "V" else array


def _restored(name: str, stored: Any, like: Any) -> Any:
    if _is_key(like):
        stored = jax.random.wrap_key_data(stored, dtype=like.dtype)
    if stored.shape != np.shape(like):
        raise ValueError(
            f"`{name}` was stored with shape {stored.shape}, but in `like` it has "
            f"{np.shape(like)}. Build `like` as the stored object was built."
        )
    if isinstance(like, (np.ndarray, np.generic)):
        return np.asarray(stored, like.dtype)
    return jnp.asarray(stored, like.dtype) if hasattr(like, "dtype") else stored.item()
