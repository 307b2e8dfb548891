"""For the evaluators of RoboTwin and RMBench: `policy_name: dejavla_client.robotwin`."""

from .client.robotwin import eval, get_model, reset_model

__all__ = ["eval", "get_model", "reset_model"]
