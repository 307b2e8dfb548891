"""What a pretrained backbone's weights were made for. It is read from a checkpoint, and saved with a run."""

from dejavla.nn.siglip import TowerSizes
from dejavla.nn.trunk import Geometry
from dejavla.settings import Count, Positive, Settings

ARCHITECTURE_FILE = "architecture.json"
TOKENIZER_FILE = "tokenizer.json"


class Architecture(Settings):
    tower: TowerSizes
    layers: Count
    heads: Count
    head_size: Count
    heads_per_key: Count
    width: Count
    hidden: Count
    expert_width: Count
    expert_hidden: Count
    epsilon: Positive
    vocabulary: Count
    own_head: bool  # Otherwise words are scored by their embeddings.
    longest_prompt: Count  # In tokens.
    keeps_end: bool = False  # Of a prompt that is cut.
    first_token: int | None = None  # Put before a prompt that does not start with it.
    action_width: Count = 32
    state_width: Count = 32
    periods: tuple[Positive, Positive] = (0.004, 4.0)  # Of the flow time's embedding.

    # SmolVLA only.
    pooling: Count = 1  # Patches a side that make one token.
    crossing: tuple[int, ...] = ()
    expert_stride: Count = 1
    markers: tuple[int, int] | None = (
        None  # The tokens that frame a picture: both before it, the first after.
    )
    empty_cameras: int = 0  # Nothing is left of them but their markers.

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.layers, self.heads, self.head_size, self.heads_per_key)


SMOLVLA = Architecture(
    tower=TowerSizes(layers=12, width=768, hidden=3072, heads=12, patch=16, grid=32, resolution=512),
    layers=16,
    heads=15,
    head_size=64,
    heads_per_key=3,
    width=960,
    hidden=2560,
    expert_width=720,
    expert_hidden=2048,
    epsilon=1e-5,
    vocabulary=49_280,
    own_head=True,
    longest_prompt=48,
    keeps_end=True,
    pooling=4,
    crossing=tuple(range(1, 16, 2)),
)

PI05 = Architecture(
    tower=TowerSizes(layers=27, width=1152, hidden=4304, heads=16, patch=14, grid=16, resolution=224),
    layers=18,
    heads=8,
    head_size=256,
    heads_per_key=8,
    width=2048,
    hidden=16_384,
    expert_width=1024,
    expert_hidden=4096,
    epsilon=1e-6,
    vocabulary=257_152,
    own_head=False,
    longest_prompt=200,
)
