"""From a model's output to predictions: which parts of it count, and the activation of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from learnkit._utils.outputs import entries, head_outputs, is_hugging_face_style, without_loss
from learnkit.data import Boxes, Category, Heads, HeadsLoss, Target
from learnkit.engine.calls.loss_call import takes_scores
from learnkit.engine.calls.model_loss import ModelLoss, losses_in
from learnkit.metrics import main_output


@dataclass
class Activation:
    target: Target
    loss_func: Any
    mention: Callable[[str], None]

    def __call__(self, pred: Any) -> Any:
        """What `get_preds` gives. A loss of the user's own gets the output whole, and so does the user."""
        target, pred = self.target, without_loss(pred)
        if _is_detections(pred):
            return pred
        if isinstance(target, Heads) and not target.implied:
            return target.activate(pred, self.loss_func)
        target = Target() if isinstance(target, Heads) else target
        return target.activate(self._scores(pred) if self._scores_only(pred) else pred, self.loss_func)

    def by_head(self, pred: Any) -> tuple[Target, Any]:
        """One activated tensor with its kind, or a tuple of them with their `Heads`."""
        target, loss_func, pred = self.target, self.loss_func, without_loss(pred)
        if _is_detections(pred):
            return target if isinstance(target, Boxes) else Target(), pred
        activates_whole = callable(getattr(loss_func, "activation", None))
        if not isinstance(target, Heads):
            outputs = _heads(pred)
            if self._scores_only(pred) or all(self._is_auxiliary(other, outputs[0]) for other in outputs[1:]):
                return target, target.activate(self._scores(pred), loss_func)
            target = Heads([target])
            if getattr(loss_func, "activates_first_head", False):
                loss_func, activates_whole = HeadsLoss([loss_func]), False
            pred = pred if activates_whole else tuple(outputs)
        probs = target.activate(pred, loss_func)
        if isinstance(probs, Tensor):
            return (Target(), probs if activates_whole else main_output(pred)) if target.implied else (target[0], probs)
        probs = tuple(head_outputs(probs, target.names) if isinstance(probs, Mapping) else probs)
        return target.for_outputs(len(probs)), probs

    def _is_auxiliary(self, other: Tensor, first: Tensor) -> bool:
        """More scores for the same classes, as in deep supervision."""
        return isinstance(self.target, Category) and other.ndim == first.ndim and other.shape[1:2] == first.shape[1:2]

    def _scores_only(self, pred: Any) -> bool:
        """A model with no target that returns no loss is only being run, and all of its output is wanted."""
        if isinstance(self.loss_func, ModelLoss) and type(self.target) is Target:
            return bool(losses_in(pred)) or is_hugging_face_style(pred)
        return takes_scores(self.loss_func)

    def _scores(self, pred: Any) -> Tensor:
        outputs = _heads(pred)
        if len(outputs) > 1 and outputs[0].ndim:
            self.mention(
                f"The model returns {len(outputs)} outputs, and predictions are made of the first. For all of them, "
                "use get_preds(act=lambda out: out), or give the data a target for each."
            )
        return outputs[0]


def _is_detections(pred: Any) -> bool:
    """A dict for each image."""
    return isinstance(pred, list) and bool(pred) and isinstance(pred[0], Mapping)


def _heads(pred: Any) -> list[Tensor]:
    """The scores, and any further outputs with a row for each item, unless their names say that they are no heads."""
    first, named = main_output(pred), entries(pred)
    if pred is first or "logits" in named or is_hugging_face_style(pred):
        return [first]
    others = [t for key, t in named.items() if isinstance(t, Tensor) and not str(key).startswith(("aux", "loss"))]
    return [first, *(t for t in others if t is not first and t.is_floating_point() and t.shape[:1] == first.shape[:1])]
