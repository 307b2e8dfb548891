"""From the opened data to a run's config, and to the corpora that it trains on and holds out."""

from dejavla.backbones.fleet import Fleet, Member
from dejavla.backbones.scaling import Scaling
from dejavla.console import say
from dejavla.errors import UserError
from dejavla.methods.corpus import Corpus
from dejavla.policy.origin import Origin
from dejavla.policy.run import RunConfig
from dejavla.training.demonstrations import choose_held_out, make_corpus
from dejavla.training.settings import TrainSettings
from dejavla.training.sources import Mixture


def configure(mixture: Mixture, settings: TrainSettings) -> RunConfig:
    """Each robot holds out its own share of episodes."""
    held_out = set().union(
        *(choose_held_out(each.episodes, settings.holdout, settings.seed) for each in mixture.robots)
    )
    members = [
        Member(
            name=shown.name,
            robot=shown.robot,
            instructions=tuple(
                dict.fromkeys(e.instruction for e in shown.episodes if e.fingerprint not in held_out)
            ),
            recorded_size=next(
                (len(shown.episodes[0].frame(it, 0)) for it in shown.robot.cameras), settings.image_size
            ),
            recorded_shapes={
                name: shown.episodes[0].frame(name, 0).shape[:2] for name in shown.robot.cameras
            },
        )
        for shown in mixture.robots
    ]
    episodes = [episode for shown in mixture.robots for episode in shown.episodes]
    fleet, (policy, training) = Fleet(members), settings.split()
    return RunConfig(
        policy=policy,
        training=training,
        robot=fleet.joint,
        robot_name=members[0].name,
        members=fleet.members if len(fleet) > 1 else (),
        recorded_size=members[0].recorded_size,
        recorded_shapes=members[0].recorded_shapes,
        instructions=fleet.instructions,
        labels=tuple(dict.fromkeys(segment.label for episode in episodes for segment in episode.segments)),
        data=mixture.addresses,
        trained=tuple(episode.fingerprint for episode in episodes if episode.fingerprint not in held_out),
        held_out=tuple(episode.fingerprint for episode in episodes if episode.fingerprint in held_out),
        videos=tuple(episode.fingerprint for source in mixture.videos for episode in source.episodes),
    )


def same_data(config: RunConfig, mixture: Mixture) -> RunConfig:
    now = configure(mixture, TrainSettings.of_run(config))
    if any(
        getattr(now, part) != getattr(config, part)
        for part in ("trained", "held_out", "videos", "instructions", "labels", "robot")
    ):
        raise UserError(
            f"The run began on other episodes than these, from {', '.join(config.data)}. "
            "Resume it on that data, or start a new run."
        )
    return config


def make_corpora(
    config: RunConfig,
    mixture: Mixture,
    scaling: Scaling | None,
    settings: TrainSettings,
    origin: Origin | None,
) -> tuple[Corpus, Corpus | None]:
    """The episodes to train on and those held out. Only the first shape the scaling, each robot's apart."""
    trained, held_out = set(config.trained), set(config.held_out)
    if scaling is None:
        own = []
        for shown in mixture.robots:
            episodes = [episode for episode in shown.episodes if episode.fingerprint in trained]
            rows = (
                shown.robot,
                [e.states for e in episodes],
                [e.actions for e in episodes],
                config.policy.chunk,
            )
            own.append(origin.scaling(*rows, settings.statistics) if origin else Scaling.fit(*rows))
        scaling = Scaling.join(own)

    def corpus(chosen: set[str]) -> Corpus:
        return make_corpus(mixture, chosen, config.layout, scaling, settings.trim_idle)

    taught, scored = corpus(trained), corpus(held_out) if held_out else None
    if scored is not None:
        scored.held_out_from = taught
    return taught, scored


def announce(trained: Corpus, held_out: Corpus | None) -> None:
    kept_out, fleet = len(held_out.episodes) if held_out else 0, trained.layout.fleet
    say(f"{len(trained.episodes)} episodes of {len(trained):,} frames to train on, {kept_out} held out.")
    for number, robot in enumerate(fleet.robots):
        if len(fleet) > 1:
            own = trained.robots == number
            share = trained.weights[own].sum() / trained.weights.sum()
            say(f"Robot {fleet.names[number]}: {own.sum()} episodes, {share:.0%} of the draws.")
        say(f"Cameras: {', '.join(robot.cameras) or 'none'}.")
        for kind in dict.fromkeys(action.kind for action in robot.actions):
            say(f"Actions of kind {kind}: {', '.join(a.name for a in robot.actions if a.kind == kind)}.")
        spreads = trained.scaling.action.spread[fleet.actions[number]]
        if constant := [a.name for a, spread in zip(robot.actions, spreads, strict=True) if not spread]:
            say(f"Constant actions, which the policy repeats: {', '.join(constant)}.")
    if idle := len(trained) - len(trained.drawable):
        say(f"{idle:,} frames of rest at the episodes' starts are skipped; --no-trim-idle keeps them.")
