"""What the router is told about one model."""

from dataclasses import dataclass, replace

from baton.config.engine import ModelChoice
from baton.core.errors import BatonError
from baton_router.config import MODELS_OWN, RouterConfig
from baton_router.placement.snapshot import Policy
from baton_router.scaling.config import ClusterConfig, ScalingConfig


@dataclass(frozen=True)
class ModelSettings:
    choice: ModelChoice
    config: RouterConfig
    scaling: ScalingConfig
    cluster: ClusterConfig

    def __post_init__(self) -> None:
        if self.scaling.autoscale:
            self.scaling.check_budget(self.cluster.gpus_per_worker)
        elif self.cluster.scale_deployments:
            raise BatonError("--scale-deployments does nothing without --autoscale; give both or neither.")

    @property
    def policy(self) -> Policy:
        return Policy(
            name=self.config.routing_policy,
            min_handoff_tokens=self.config.min_handoff_tokens,
            target_ttft=self.scaling.target_ttft,
            target_tpot=self.scaling.target_tpot,
        )

    def for_another(self, name: str) -> "ModelSettings":
        """For a model that only its workers have named."""
        return ModelSettings(
            ModelChoice(name, download_dir=self.choice.download_dir),
            replace(self.config, **{each: getattr(RouterConfig, each) for each in MODELS_OWN}),
            replace(self.scaling, autoscale=False),
            ClusterConfig(),
        )
