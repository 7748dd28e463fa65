"""What forward passes write to a model: noted before each training batch, and searched for infinities after it."""

from torch import Tensor, nn

from learnkit.state.modules import own_attributes, state_tensors
from learnkit.state.snapshot import Snapshot

Place = tuple[nn.Module, str]


class ForwardState:
    """Most passes change values and replace no object. The modules are walked only after one that does."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        self._never_finite: set[Place] = set()  # Such as masks.
        self._snapshot: Snapshot | None = None
        self._tensors: list[Tensor] = []
        self._flags: set[tuple[nn.Module, str, bool]] = set()  # All that the modules have had.
        self.has_new_flag = False  # At the latest `note`. It may switch on a branch that no audit has seen.

    def note(self) -> Snapshot:
        """It holds until the next call."""
        self.has_new_flag = False
        if self._snapshot is None or not self._snapshot.retake():
            self.note_flags()
            self._snapshot, self._tensors = Snapshot().add_forward_state(self.modules), list(self._places().values())
        return self._snapshot

    def tensors(self) -> list[Tensor]:
        """The buffers and attributes that should be finite."""
        if self._snapshot is not None and self._snapshot.holds_same_objects():
            return self._tensors
        return list(self._places().values())

    def not_finite(self) -> set[Place]:
        return {place for place, t in self._places().items() if not t.isfinite().all()}

    def excuse(self, places: set[Place]) -> None:
        """These are not finite in fp32 either."""
        if places:
            self._never_finite |= places
            self._snapshot = None

    def note_flags(self) -> None:
        flags = {(m, key, v) for m in self.modules for key, v in own_attributes(m).items() if type(v) is bool}
        self.has_new_flag = not flags <= self._flags
        self._flags |= flags

    def _places(self) -> dict[Place, Tensor]:
        found = {(module, key): t for module in self.modules for key, t in state_tensors(module).items()}
        return {place: t for place, t in found.items() if place not in self._never_finite}
