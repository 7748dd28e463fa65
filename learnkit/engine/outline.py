"""The loop as text, with the callbacks that act at each event."""

from learnkit.engine.events import Callback, hooks

LOOP = """\
around_fit
  around_run
    before_fit
    around_epoch
      before_epoch
      around_phase
        before_train
          before_batch
          around_batch
            around_forward
            after_pred
            after_loss
            before_backward
          after_backward
            prepare_grads
            before_step
            after_step
          after_batch
          batch_done
        after_train
      around_inference
        around_phase
          before_validate
            before_batch
            around_batch
              around_forward
              after_pred
              after_loss
            after_batch
            batch_done
          after_validate
      score_epoch
      after_epoch
      epoch_done
    after_fit"""


def outline(cbs: list[Callback]) -> str:
    lines = LOOP.splitlines()
    width = max(map(len, lines)) + 2
    acting = [", ".join(type(cb).__name__ for cb in _acting(cbs, line.strip())) for line in lines]
    return "\n".join((line.ljust(width) + names).rstrip() for line, names in zip(lines, acting, strict=True))


def _acting(cbs: list[Callback], event: str) -> list[Callback]:
    """The precision policy works just inside these two scopes, and shows as the callback that set it."""
    policies = [cb for cb in cbs if cb.half_settings and event in ("around_batch", "around_forward")]
    return [cb for cb, _ in hooks(cbs, event)] + policies[-1:]
