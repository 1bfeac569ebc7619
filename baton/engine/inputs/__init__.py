"""From a step's chunks to its tensors on the device."""

from baton.engine.inputs.buffer import Inputs, Padding, StepLimits
from baton.engine.inputs.fields import token_fields
from baton.engine.inputs.rehearsal import filler, spread, warm_up_steps
from baton.engine.inputs.unread import Unread

__all__ = ["Inputs", "Padding", "StepLimits", "Unread", "filler", "spread", "token_fields", "warm_up_steps"]
