"""Training with the weights and the optimizer on the device."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from . import _native
from ._model import Device, Model, require_model
from ._reports import Report, parsed
from ._solver import Predictor
from ._values import Array, Data, FilePath, named, rows_of, settings


class Trainer:
    """Trains a Model, or a PyTorch module with an `example` of its inputs, which is left as it is.

    Further keyword arguments are the options and the settings of training in docs/training.md. By default it
    runs in training mode, in which a batch norm with frozen parameters keeps its statistics. A module that is
    all in eval() stays so. `lengths` are those of `nilgrad.torch.export`.

    With `lora`, it trains adapters of that rank, for the weights that `parameters` chooses or else for all
    but the embeddings. Their scale is `lora_alpha` / `lora`, and by default 1.
    """

    def __init__(
        self,
        model: Any,
        loss: str | None,
        batch: int = 128,
        device: str | int | Device = "auto",
        *,
        optimizer: str = "adam",
        lr: float = 0.001,
        example: Any = None,
        lengths: Mapping[str, int] | None = None,
        lora: int | None = None,
        lora_alpha: float | None = None,
        **options: Any,
    ) -> None:
        self._module = model if hasattr(model, "named_parameters") else None
        if self._module is not None:
            from .torch._export import default_mode, to_model

            if example is None:
                raise TypeError(
                    "a module needs an example of its inputs, as in Trainer(module, …, example=(x,))"
                )
            mode = options.setdefault("mode", default_mode(model))
            model = to_model(model, example, lengths, training=mode != "eval")
        elif lengths:
            raise TypeError("lengths go with a PyTorch module; a Model has those that it was exported with")
        self.device = Device(device)
        self._batch = batch
        self._epochs = 0
        self._seed = options.get("seed", 0)
        self._has_adapters = lora is not None
        native = require_model(model)
        if lora is not None:
            chosen = options.get("parameters") or []
            patterns = [chosen] if isinstance(chosen, str) else list(chosen)
            alpha = lora if lora_alpha is None else lora_alpha
            native, options["parameters"] = native.with_adapters(patterns, lora, alpha, self._seed)
        elif lora_alpha is not None:
            raise TypeError("lora_alpha goes with lora")
        given = settings({"loss": loss, "batch": batch, "optimizer": optimizer.lower(), "lr": lr, **options})
        self._native = _native.Trainer(self.device._native, native, given)

    def step(self, x: Data, y: Data) -> None:
        """Queues a step on one batch."""
        self._native.step(named(x), named(y))

    def accumulate(self, x: Data, y: Data) -> None:
        """Queues a batch's gradients, which the next step applies with its own. It needs accumulate=True."""
        self._native.accumulate(named(x), named(y))

    def load_data(self, x: Data, y: Data) -> None:
        """Keeps a data set for `step_on`: on the device, if it fits."""
        self._native.load_data(named(x), named(y))

    def step_on(self, rows: Iterable[int]) -> None:
        self._native.step_on([int(row) for row in rows])

    def fit(self, x: Data, y: Data, epochs: int = 1) -> list[Report]:
        """Takes shuffled batches of all rows, but for a last batch of one. Returns each epoch's progress."""
        self.load_data(x, y)
        rows, history = rows_of(named(y)), []
        for _ in range(epochs):
            self._epochs += 1
            order = np.random.default_rng([self._seed, self._epochs]).permutation(rows)
            for first in range(0, max(rows - (self._batch > 1), 1), self._batch):
                self.step_on(order[first : first + self._batch])
            history.append(self.progress())
            if history[-1].loss is None:
                raise FloatingPointError(f"no step of epoch {self._epochs} had a finite loss; try a lower lr")
        return history

    def progress(self) -> Report:
        """Waits for the queued steps. Its `loss` is the mean since the last call."""
        progress: Report = parsed(self._native.progress())
        return progress

    def set_learning_rate(self, lr: float) -> None:
        self._native.set_learning_rate(lr)

    def evaluate(self, x: Data, y: Data) -> Report:
        """The `loss`, and a classifier's `accuracy` and `classes` or a regression's `r_squared`."""
        evaluation, classes = self._native.evaluate(named(x), named(y))
        return Report(**{"r_squared": None, "classes": parsed(classes), **vars(parsed(evaluation))})

    def predict(self, x: Data) -> Array:
        return Predictor(self.model(), self._batch, self.device).predict(x)

    def model(self) -> Model:
        """The model with the present weights."""
        return Model(self._native.model())

    def state_dict(self) -> Mapping[str, Any]:
        """For a module, what its `load_state_dict` takes, with any adapters merged. For a Model, NumPy
        arrays."""
        model = self.model()
        if self._module is None:
            return model.state_dict()
        state = (Model.from_onnx(model.to_onnx()) if self._has_adapters else model).state_dict()
        from .torch import state_dict

        return state_dict(self._module, state)

    def save_checkpoint(self, path: FilePath, notes: str = "") -> None:
        self._native.save_checkpoint(path, notes)

    def load_checkpoint(self, path: FilePath) -> str:
        """Returns its notes."""
        return self._native.load_checkpoint(path)
