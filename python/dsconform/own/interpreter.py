"""Computes each operator of a reference in every lane, through torch's dispatch mode."""

import collections
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dsconform.own import UnusableError, error_model, formats
from dsconform.own.composites import COMPOSITES
from dsconform.own.history import History
from dsconform.own.lanes import EXACT, TIPPED, Lanes, Values
from dsconform.own.noise import Noise
from dsconform.own.operation import Operation, mapped, tensors_in
from dsconform.own.selections import Selection, is_selection, select

_EMPTIES = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# Their results are floats, but jump.
_STEPS = (*_COMPARISONS, "round", "floor", "ceil", "trunc", "frac", "sign", "sgn", "heaviside")
_STEPS_OF_QUOTIENTS = ("floor_divide", "remainder", "fmod")


def _lane(values: Values, lane: int) -> Tensor:
    return values.get(lane, values[EXACT])


def _is_random(operation: Operation) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.operator.tags


def _factors(operation: Operation) -> list[Tensor]:
    """The two operands that a GEMM multiplies."""
    first = 1 if "add" in operation.name else 0
    return operation.operands[first : first + 2] if operation.name in error_model.GEMMS else []


def _compacting_masks(operation: Operation) -> list[Tensor]:
    """The masks that decide where every later element goes, so that all lanes must share them."""
    arguments = operation.arguments
    is_fill = operation.name == "index_put" and arguments["values"].numel() == 1
    if is_fill or operation.name not in ("index", "index_put", "nonzero", "masked_select", "masked_scatter"):
        return []
    masks = tensors_in(arguments.get("indices") or arguments.get("mask", arguments["self"]))
    return [own for own in masks if own.dtype == torch.bool]


class Interpreter(TorchDispatchMode):
    """One run of a reference. `asked` has ids to continue with, by the number of the selection."""

    def __init__(self, replicas: int, seed: int, model: error_model.ErrorModel, asked: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.lanes = Lanes(replicas, torch.Generator().manual_seed(seed))
        self.selections: list[Selection] = []
        self.unknown: set[str] = set()
        """The operators that have no error model of their own."""
        self.has_escapes = False
        """Whether a computed float became a Python number, which has no lanes."""
        self.has_lost_ties = False
        """Whether a tipped lane was dropped, because its mask or index no longer fitted the exact lane's shapes."""
        self.flops = 0
        self.elements_read: collections.Counter[int] = collections.Counter()
        """By the id of the shadow."""
        self._model, self._asked = model, asked
        self._noise = Noise(self.lanes.replicas, seed)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # It would import torch's compiler, which takes seconds.

    def note_escape(self, tensor: Tensor) -> None:
        shadow = self.lanes.shadow(tensor)
        shadow.was_read = True
        self.has_escapes |= shadow.history.is_computed and formats.is_continuous(tensor.dtype)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operation = Operation(operator, args, kwargs or {})
        if operator.namespace in ("profiler", "prim") or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **operation.kwargs)
        with torch.no_grad():
            with self:
                restated = COMPOSITES.get(str(operator), operator.decompose)(*args, **operation.kwargs)
            if restated is not NotImplemented:
                return restated
            if operator.namespace != "aten":
                raise UnusableError(f"the reference calls {operator}, whose arithmetic is hidden; use plain PyTorch")
            if operator.is_view or operation.name in ("_unsafe_view", "unsafe_split", "resize", "set"):
                return operator(*args, **operation.kwargs)
            return self._compute(operation)

    def _compute(self, operation: Operation) -> Any:
        # The run in the reference's own types gives the results' types and layouts, and raises its own errors.
        result, computed = operation.run(lambda tensor: tensor, is_wide=False)
        if any(own.is_meta for own in [*computed, *operation.operands]):
            return operation.operator(*operation.args, **operation.kwargs)
        targets = [*operation.mutated, *computed[len(operation.mutated) :]]
        reads = [] if operation.name in (*_EMPTIES, *error_model.CONSTANTS) else operation.operands
        operands = {id(own): self.lanes.read(own) for own in reads}
        if not targets:
            for own in reads:
                self.note_escape(own)
            return self._in_lane(operation, operands, EXACT)[0]
        self._count_work(operation, reads, computed[0])
        is_new_selection = is_selection(operation, self.lanes)
        history = History.joined(self.lanes.shadow(own).history for own in reads)
        if factors := [self.lanes.shadow(own).history for own in _factors(operation)]:
            history = History.joined([history, factors[0].times(factors[1])])
        history = self._round_probabilities(operation, operands, history)
        if is_new_selection:
            selection, results = select(operation, self.lanes, computed[-1], self._asked.get(len(self.selections)))
        else:
            results = self._results(operation, operands, computed, targets)
        for target, values in zip(targets, results, strict=True):
            if target.shape != values[EXACT].shape:
                target.resize_(values[EXACT].shape)
            self._store(operation, operands, history, target, values)
        if is_new_selection:
            selection.indices = self.lanes.shadow(targets[-1])
            self.selections.append(selection)
        originals = {id(copy): target for copy, target in zip(computed, targets, strict=True)}
        return mapped(result, lambda own: originals.get(id(own), own))

    def _round_probabilities(self, operation: Operation, operands: dict[int, Values], history: History) -> History:
        """Attention on 16-bit inputs rounds its probabilities for the tensor cores, although few references say so."""
        for factor in _factors(operation) if self.lanes.replicas and self._has_narrow_factors(operation) else ():
            own, values = self.lanes.shadow(factor).history, operands[id(factor)]
            half = next((dtype for dtype in formats.HALVES if dtype in own.narrow_types), None)
            if own.is_softmax and half:
                error = error_model.Error(formats.rounding_variance(half, values[EXACT]))
                operands[id(factor)] = self._noise.add("probabilities", values, error)
                return history.rounded_to(half)
        return history

    def _has_narrow_factors(self, operation: Operation) -> bool:
        return all(self.lanes.shadow(own).history.narrow_types for own in _factors(operation))

    def _count_work(self, operation: Operation, reads: list[Tensor], result: Tensor) -> None:
        for own in reads:
            is_table = operation.name in error_model.GATHERS and own is reads[0]
            if not any(own is target for target in operation.mutated):
                self.elements_read[id(self.lanes.shadow(own))] += result.numel() if is_table else own.numel()
        if operation.name in ("mm", "bmm", "mv", "addmm", "baddbmm", "addmv"):
            self.flops += 2 * result.numel() * reads[-2].shape[-1]

    def _in_lane(self, operation: Operation, operands: dict[int, Values], lane: int) -> tuple[Any, list[Tensor]]:
        def in_lane(tensor: Tensor) -> Tensor:
            is_read = id(tensor) in operands
            return _lane(operands[id(tensor)], lane) if is_read else tensor.detach().to(formats.widest(tensor.dtype))

        try:
            return operation.run(in_lane)
        except (RuntimeError, IndexError) as error:
            raise UnusableError(f"{operation.operator} cannot run in float64: {error}") from None

    def _is_step(self, operation: Operation, targets: list[Tensor]) -> bool:
        jumps = operation.name in _STEPS + _STEPS_OF_QUOTIENTS or operation.arguments.get("rounding_mode")
        return bool(jumps) or any(self.lanes.shadow(target).dtype is None for target in targets)

    def _results(
        self, operation: Operation, operands: dict[int, Values], computed: list[Tensor], targets: list[Tensor]
    ) -> list[Values]:
        """Each result in each lane, before its own error."""
        if operation.name in _EMPTIES:
            return [{EXACT: formats.unwritten(computed[0].shape, computed[0].dtype)}]
        if _is_random(operation):
            return [{EXACT: own.to(formats.widest(own.dtype))} for own in computed]
        for mask in _compacting_masks(operation):
            self.has_lost_ties |= len(operands[id(mask)]) > 1
            operands = operands | {id(mask): {EXACT: operands[id(mask)][EXACT]}}
        is_noisy = any(lane > EXACT for values in operands.values() for lane in values)
        if self._is_step(operation, targets):
            if is_noisy and operation.name in _COMPARISONS and not operation.mutated:
                return [self._compared(operation, operands)]
            operands = {key: {EXACT: own[EXACT]} | self.lanes.tipped(own) for key, own in operands.items()}
        elif self.lanes.replicas:
            operands = {key: self._as_argument(operation, own) for key, own in operands.items()}
        results = [{EXACT: own} for own in self._in_lane(operation, operands, EXACT)[1]]
        for lane in {lane for values in operands.values() for lane in values} - {EXACT}:
            try:
                others = self._in_lane(operation, operands, lane)[1]
            except UnusableError:
                if lane not in TIPPED:
                    raise
                self.has_lost_ties = True
                continue
            for values, own in zip(results, others, strict=True):
                if own.shape == values[EXACT].shape:
                    values[lane] = own
                else:
                    self.has_lost_ties = True
        return results

    def _as_argument(self, operation: Operation, values: Values) -> Values:
        is_float = formats.is_float(values[EXACT].dtype)
        error = self._model.of_argument(operation, values[EXACT]) if is_float else None
        return values if error is None else self._noise.add(f"argument of {operation.name}", values, error)

    def _compared(self, operation: Operation, operands: dict[int, Values]) -> Values:
        """Tips the difference of the two sides, since a value always equals itself, whatever its error."""
        sides = [operands.get(id(own)) or {EXACT: own} for own in operation.args[:2]]
        differences = {}
        for lane in sides[0].keys() | sides[1].keys():
            left, right = (torch.as_tensor(_lane(side, lane), dtype=torch.float64) for side in sides)
            differences[lane] = torch.where(left == right, 0.0, left - right)
        decided = {EXACT: differences[EXACT]} | self.lanes.tipped(differences)
        return {lane: getattr(torch, operation.name)(own, 0) for lane, own in decided.items()}

    def _store(
        self, operation: Operation, operands: dict[int, Values], history: History, target: Tensor, values: Values
    ) -> None:
        """Adds the operator's own error to `values`, and writes them. `history` is that of the operands."""
        is_step = self._is_step(operation, [target])
        is_given = operation.name in _EMPTIES or _is_random(operation) or is_selection(operation, self.lanes)
        history = history.after(operation.name, target.dtype, is_given or error_model.is_move(operation), is_step)
        if not (is_step or is_given or error_model.is_known(operation)):
            self.unknown.add(operation.name)
        if not (is_step or is_given) and self.lanes.replicas and target.numel():
            noisy = self._with_error(operation, operands, target, values)
            is_rounded = noisy is not values and target.dtype in formats.HALVES
            values, history = noisy, history.rounded_to(target.dtype) if is_rounded else history
        shadow = self.lanes.write(target, values)
        shadow.history, shadow.was_read = History.joined([shadow.history, history]), False

    def _with_error(self, operation: Operation, operands: dict[int, Values], target: Tensor, values: Values) -> Values:
        def exact(tensor: Tensor) -> Tensor:
            return operands[id(tensor)][EXACT] if id(tensor) in operands else tensor.to(formats.widest(tensor.dtype))

        is_noisy = any(lane > EXACT for own in operands.values() for lane in own)
        model = replace(self._model, has_tensor_cores=True) if self._has_narrow_factors(operation) else self._model
        error = model.of_result(operation, exact, values[EXACT], target.dtype, is_noisy)
        if error is None:
            return values
        noisy = self._noise.add(f"{operation.name} to {target.dtype}", values, error)
        if operation.name == "log2":
            # As in `fp8/quantize`, a scale that is exactly a power of two has only one right exponent.
            is_whole = formats.is_power_of_two(exact(operation.operands[0]).double())
            noisy = {lane: torch.where(is_whole & (lane > EXACT), values[EXACT], own) for lane, own in noisy.items()}
        return noisy
