"""Which role the rows of a transform have, and where they were in the input of the fit."""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

from etlcli.errors import EtlError
from etlcli.expr.analysis import input_names
from etlcli.ops.base import Role
from etlcli.workflow.fitted import Fitted
from etlcli.workflow.graph import Graph
from etlcli.workflow.planner import Situation


class Standing(NamedTuple):
    role: Role
    positions: Sequence[int | None] = ()  # of each file's first row in the input of the fit, if it was part of that
    reason: str = ""  # for the user, if the role matters and they did not give it

    def situation(self, fitted: Fitted, rows_per_input: Sequence[int] = (), history_rows: int = 0) -> Situation:
        starts = list(accumulate(rows_per_input, initial=history_rows))
        positions = [*self.positions, *[None] * len(starts)]
        shifts = [
            -history_rows if at is None else at - start for start, at in zip(starts[:-1], positions, strict=False)
        ]
        is_fit_input = bool(self.positions) and None not in self.positions and not any(shifts)
        is_fit_input &= starts[-1] == sum(file.rows for file in fitted.manifest.fit_files)
        return Situation(self.role, is_fit_input, tuple(starts[:-1]) or (0,), tuple(shifts) or (0,))


def standing_of(
    fitted: Fitted,
    graph: Graph,
    offered: Collection[str],
    fingerprints: Callable[[], Sequence[str]],
    given: Role | None,
    option: str,
) -> Standing:
    """`graph` is the part of the workflow to be computed, and `option` is how the user gives a role."""
    if not (plan := fitted.plan(graph, Situation("eval", False))).depends_on_role:
        return Standing(given or "eval")
    files, firsts = fitted.manifest.fit_files, dict[str, list[int]]()
    for file, first in zip(files, accumulate((file.rows for file in files), initial=0), strict=False):
        firsts.setdefault(file.fingerprint, []).append(first)
    positions = [_next_of(firsts.get(fingerprint)) for fingerprint in fingerprints()]
    if given:
        return Standing(given, positions)
    if positions and None not in positions:
        return Standing("train", positions, "they were part of the fit")
    whole = fitted.plan(fitted.graph, Situation("eval", False))
    targets = list(filter(None, (input_names([x], table="") for x in whole.targets)))
    if targets and not any(set(names) <= set(offered) for names in targets):
        return Standing("serve", positions, "they have no target")
    if not set(plan.request_columns()) <= set(offered):
        return Standing("serve", positions, "they lack columns that only training and evaluating need")
    telling, some_known = [op for op in graph.ops if op.tells_train_from_eval], any(at is not None for at in positions)
    if telling and (targets or some_known):
        known = "only some of these files were" if some_known else "these rows are not known as"
        raise EtlError(
            f"{type(telling[0]).__name__} treats training rows differently, and {known} part of the fit; "
            f"pass {option.format('eval')} for rows that the fit never saw, or {option.format('train')} for its "
            "own rows in their order"
        )
    return Standing("eval", positions, "they were not part of the fit")


def _next_of(firsts: list[int] | None) -> int | None:
    """A file that the fit had several times takes those places in turn."""
    return None if not firsts else firsts.pop(0) if len(firsts) > 1 else firsts[0]
