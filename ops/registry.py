"""Ops by name: etl's own, and those of installed plug-ins."""

from etlcli import ops
from etlcli.errors import EtlError, suggestion
from etlcli.ops.base import Op

ENTRY_POINTS = "etlcli.ops"

OPS: dict[str, type[Op]] = {
    name: op for name, op in sorted(vars(ops).items()) if isinstance(op, type) and op is not ops.LambdaOp
}
"""Those that a workflow file can name."""


def op_named(name: str) -> type[Op]:
    if name in OPS:
        return OPS[name]
    from importlib.metadata import entry_points

    offered = entry_points(group=ENTRY_POINTS)
    if name not in offered.names:
        advice = "use Compute, or a plug-in" if name == "LambdaOp" else suggestion(name, [*OPS, *offered.names])
        raise EtlError(f'no op "{name}"; {advice} (a plug-in\'s op is found once its package is installed)')
    if len(targets := {entry.value for entry in offered.select(name=name)}) > 1:
        raise EtlError(f'several plug-ins offer the op "{name}": {", ".join(sorted(targets))}')
    try:
        op = offered[name].load()
    except Exception as error:  # A plug-in can raise anything.
        raise EtlError(f'the plug-in op "{name}" cannot be loaded: {type(error).__name__}: {error}') from error
    if not (isinstance(op, type) and issubclass(op, Op) and op.__name__ == name):
        raise EtlError(f'the entry point "{name}" must be a subclass of etlcli.ops.base.Op with that name')
    return op


def is_registered(op: type[Op]) -> bool:
    try:
        return op_named(op.__name__) is op
    except EtlError:
        return False


def require_installed(plug_ins: list[str]) -> None:
    for name in plug_ins:
        op_named(name)
