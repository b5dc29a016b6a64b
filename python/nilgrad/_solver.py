"""Gradients, predictions and the audit.

Their further keyword arguments are the options in docs/training.md, such as terms or memory_limit.
"""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from . import _native
from ._model import Device, Model, require_model
from ._reports import Audit, Report, RowAudit, parsed
from ._values import Array, Data, named, rows_of, settings


class Gradients(dict[str, Array]):
    """Each gradient under the name of its parameter or input, and the `loss`."""

    def __init__(self, loss: float, gradients: Mapping[str, Array]) -> None:
        super().__init__(gradients)
        self.loss = loss


class Solver:
    """A model compiled for gradients, of up to `batch` rows at once.

    `loss` is "mse", "l1", "huber", "cross-entropy", "bce", "relative-l1", "relative-l2",
    "relative-l2-luminance", "mape" or "smape". With None, a target is ∂loss/∂output.
    """

    def __init__(
        self,
        model: Model,
        loss: str | None,
        batch: int = 128,
        device: str | int | Device = "auto",
        **options: Any,
    ) -> None:
        self.device = Device(device)
        given = settings({"loss": loss, "batch": batch, **options})
        self._native = _native.Solver(self.device._native, require_model(model), given)

    def gradients(self, x: Data, y: Data) -> Gradients:
        """`x` and `y` are arrays, or dicts of them by the names of the inputs and outputs."""
        return Gradients(*self._native.gradients(named(x), named(y)))

    def jacobian_product(self, x: Data, direction: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """How fast each output changes while parameters and inputs do, at the rates under their names."""
        return self._native.jacobian_product(named(x), named(direction))

    def hessian_product(self, x: Data, y: Data, direction: Mapping[str, ArrayLike]) -> Gradients:
        """Likewise how fast the gradients change."""
        return Gradients(*self._native.hessian_product(named(x), named(y), named(direction)))

    def check(self, x: Data, y: Data, direction: Mapping[str, ArrayLike] | None = None) -> Report:
        """Compares the gradients, or both products along a `direction`, with the CPU's in float64.

        See `passed` and `relative_error`.
        """
        along = None if direction is None else named(direction)
        check: Report = parsed(self._native.check(named(x), named(y), along))
        return check

    def set_parameters(self, parameters: Mapping[str, ArrayLike]) -> int:
        """Sends those that have changed, and returns how many those were."""
        return self._native.set_parameters(named(parameters))

    def repeat(self) -> float:
        """Runs the last batch again and reads the loss alone, as a benchmark does."""
        return self._native.repeat()

    def statistics(self) -> Report:
        """The size of the work."""
        statistics: Report = parsed(self._native.statistics())
        return statistics


class Predictor:
    """A model compiled for inference. Its options are precision, memory_limit, kernels_for and normals."""

    def __init__(
        self, model: Model, batch: int = 128, device: str | int | Device = "auto", **options: Any
    ) -> None:
        self.device = Device(device)
        given = settings({"batch": batch, **options})
        self._native = _native.Predictor(self.device._native, require_model(model), given)

    def predict(self, x: Data) -> Array:
        """The first output."""
        return next(iter(self.predict_named(x).values()))

    def predict_named(self, x: Data) -> dict[str, Array]:
        return self._native.predict(named(x))

    def normals(self, x: Data) -> Array:
        """For each row, the gradient of its first output value. It needs normals=True."""
        return self._native.normals(named(x))["normals"]


def audit(
    model: Model, x: Data, y: Data, loss: str | None, device: str | int | Device = "auto", **options: Any
) -> Audit:
    """Measures where the gradient of one batch goes."""
    inputs = named(x)
    given = settings({"loss": loss, "batch": rows_of(inputs), **options})
    return Audit(*_native.audit(Device(device)._native, require_model(model), given, inputs, named(y)))


def audit_rows(
    model: Model,
    x: Data,
    y: Data,
    loss: str | None,
    *,
    test: tuple[Data, Data] | None = None,
    device: str | int | Device = "auto",
    **options: Any,
) -> RowAudit:
    """Each row's own loss, the norm of its gradient, and its influence on the loss of `test`."""
    inputs = named(x)
    given = settings({"loss": loss, "batch": min(rows_of(inputs), 256), **options})
    tested = None if test is None else (named(test[0]), named(test[1]))
    native = Device(device)._native
    return RowAudit(_native.audit_rows(native, require_model(model), given, (inputs, named(y)), tested))
