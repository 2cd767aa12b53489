"""Compiles every GPU kernel to PTX. It needs the gpu extra, and no GPU."""

import inspect
import pkgutil
from importlib import import_module
from types import SimpleNamespace

import pyarrow as pa
from numba import cuda
from numba.cuda import dispatcher

from etlcli import Workflow, ops
from etlcli.backends.cpu import kernels as on_cpu
from etlcli.backends.gpu import kernels
from etlcli.expr import functions

# Compiling a helper function asks the device for its architecture.
dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(8, 0))

found = [kernel for kernel in vars(kernels).values() if isinstance(kernel, kernels.Kernel)]
steps, run_on_cpu = set(), on_cpu.each


def recorded(step, count, *arguments):
    steps.add((step, kernels.signature_of(arguments)))
    run_on_cpu(step, count, *arguments)


# Row steps take the types that they are called with, so a workflow on the CPU shows which those are.
on_cpu.each = recorded
on_cpu.each_looking_up = lambda step, *arguments: recorded(step, len(arguments[1]), *arguments)
table = pa.table(
    {"k": [1, 2], "s": ["a", "b"], "x": [0.5, 1], "t": pa.array([0, 1], pa.timestamp("s")), "l": [[1], [2]]}
)
text = "s < 'b' and s like 'a%' and s like '%a%' and len(string_split(left(s, -1) || k, 'a')) > if(k > 1, 0, 1)"
for node in [
    ["s"] >> ops.Compute(f"{text} and month(t + interval 1 month) > 0 and try(strptime(s, '%Y')) is null"),
    [["k", "s"]] >> ops.TargetEncoding("x") >> ops.Bucketize([0]),
    ["x", "k"] >> ops.Window("s", "t", ["sum", "max"]),
    [["s", "x"]] >> ops.Categorify(encode_type="combo"),
    ["l"] >> ops.ListSlice(2, pad=True),
    ["k"] >> ops.JoinExternal(table, "k", columns_ext="s", asof="t"),
    [["k", "x"]] >> ops.Cast("string") >> ops.ColumnSimilarity(pa.table({"id": ["1"], "feature": [1]})),
    ["k", "s"] >> ops.NegativeSample("k", "s"),
]:
    Workflow(node).fit_transform(table, device="cpu")
combined = Workflow([["s", "k"]] >> ops.Categorify(encode_type="combo"))
combined.decode(combined.fit_transform(table, device="cpu"), device="cpu")
for values in ("i8", "f8"):
    steps.add((kernels._add_one, f"i8, Tuple(({values}[], i4[], {values}[], b1[]))"))
steps.add((kernels._raise_one, "i8, Tuple((i8[], i4[], i8[], b1[]))"))

modules = [import_module(f"{functions.__name__}.{module.name}") for module in pkgutil.iter_modules(functions.__path__)]
written = {
    x
    for module in modules
    for x in vars(module).values()
    if inspect.isfunction(x) and x.__code__.co_varnames[:1] == ("i",)
}
assert found and written and not written - {step for step, _ in steps}, written - {step for step, _ in steps}
for kernel in [*found, *(kernels.kernel_over(*step) for step in steps)]:
    ptx, _ = cuda.compile_ptx(kernel.function, kernel.signature, device=False, cc=(8, 0))
    # Numba turns arithmetic on mixed signed and unsigned integers into floats, which would lose bits of keys.
    assert ".entry" in ptx and ("f8" in kernel.signature or ".f64" not in ptx), kernel.function.__qualname__
print(f"{len(found) + len(steps)} GPU kernels compile")
