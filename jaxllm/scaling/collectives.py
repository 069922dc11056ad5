"""Counts the bytes of the collective operations in a compiled program's HLO text."""

import math
import re
from collections import Counter

import numpy as np
from numpy.typing import NDArray

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")
_COLLECTIVE = re.compile(
    r"(all-gather|all-reduce|reduce-scatter|(?:ragged-)?all-to-all|collective-permute)(-start)?"
)


def count_collective_bytes(hlo: str, devices_per_node: int) -> dict[str, int]:
    """Sums the unsharded sizes of the arrays in one device's collectives, for one execution.

    A loop whose trip count depends on the data counts once.

    Args:
        hlo: The text of the optimized HLO module.
        devices_per_node: The number of devices in one node, which have consecutive ids.

    Returns:
        The bytes by operation and scope, with keys such as "all-gather between nodes".
    """
    bytes_by_computation: dict[str, Counter[str]] = {}
    # A computation precedes its callers, and the entry computation is last.
    for line in hlo.splitlines():
        header = re.match(r"(?:ENTRY )?%(\S+) \(.*\{$", line)
        if header:
            byte_counts: Counter[str] = Counter()
            bytes_by_computation[header[1]] = byte_counts
            result_bytes: dict[str, int] = {}
            continue
        instruction = _INSTRUCTION.match(line)
        if not instruction:
            continue
        name, shape, opcode, operands, attributes = instruction.groups()
        result_bytes[name] = _count_shape_bytes(shape)
        collective = _COLLECTIVE.fullmatch(opcode)
        if collective:
            operation = collective[1]
            group = _parse_first_replica_group(attributes)
            size = sum(result_bytes[operand] for operand in re.findall(r"%([^\s,]+)", operands))
            if operation == "all-gather":
                size *= len(group)
            node_count = len(set(group // devices_per_node))
            scope = "between nodes" if node_count > 1 else "within a node"
            byte_counts[f"{operation} {scope}"] += size
        elif not opcode.endswith(("-done", "-update")):
            trip_match = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
            trip_count = int(trip_match[1]) if trip_match else 1
            for callee in re.findall(r"(?:calls|body|to_apply)=%([^\s,]+)", attributes):
                callee_bytes = bytes_by_computation[callee]
                byte_counts.update({key: size * trip_count for key, size in callee_bytes.items()})
    return dict(sorted(byte_counts.items()))


def _parse_integers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]


def _count_shape_bytes(shape: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
    return sum(int(bits or 8) * math.prod(_parse_integers(dims)) // 8 for bits, dims in arrays)


def _parse_first_replica_group(attributes: str) -> NDArray[np.int64]:
    """Returns the device ids of the first replica group, in any of XLA's notations."""
    if pairs := re.search(r"source_target_pairs=\{(.*?\})\}", attributes):
        return np.array(_parse_integers(pairs[1]))
    if explicit := re.search(r"replica_groups=\{\{(.*?)\}", attributes):
        return np.array(_parse_integers(explicit[1]))
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]<=(\S+)", attributes):
        return _parse_device_ids(iota[2])[: int(iota[1])]

    mesh = re.search(
        r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", attributes
    )
    assert mesh, attributes[:200]
    axis_sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
    axis_indices = {name: [0] for name in axis_sizes}
    # A group spans an axis, written 'name', or a sub-axis, written 'name':(pre_size)size.
    for name, pre_size, size in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", mesh[3]):
        count = int(size or axis_sizes[name])
        stride = axis_sizes[name] // (int(pre_size or 1) * count)
        axis_indices[name] = [
            index + stride * step for index in axis_indices[name] for step in range(count)
        ]
    device_ids = _parse_device_ids(mesh[2] or f"[{math.prod(axis_sizes.values())}]")
    device_mesh = device_ids.reshape(list(axis_sizes.values()))
    return device_mesh[np.ix_(*axis_indices.values())].ravel()


def _parse_device_ids(text: str) -> NDArray[np.int64]:
    """Parses an explicit list, or a reshaped and transposed range such as `[2,8]T(1,0)`."""
    if not text.startswith("["):
        return np.array(_parse_integers(text))
    shape_text, _, permutation_text = text.partition("T")
    shape = _parse_integers(shape_text)
    permutation = _parse_integers(permutation_text) or range(len(shape))
    return np.arange(math.prod(shape)).reshape(shape).transpose(permutation).ravel()
