"""The public functions of every family. Each family lists its own in `__all__`."""

from typing import TYPE_CHECKING

from cudnn_cy._ops import (
    activation,
    arithmetic,
    attention,
    contraction,
    conversion,
    convolution,
    creation,
    elementwise_loss,
    experts,
    extremes,
    gathering,
    logic,
    loss,
    normalization,
    ordering,
    padding,
    pooling,
    positions,
    probabilities,
    product,
    quantization,
    random,
    rearranging,
    reduction,
    resizing,
    sampling,
    shape,
)
from cudnn_cy._ops.activation import *  # noqa: F403
from cudnn_cy._ops.arithmetic import *  # noqa: F403
from cudnn_cy._ops.attention import *  # noqa: F403
from cudnn_cy._ops.contraction import *  # noqa: F403
from cudnn_cy._ops.conversion import *  # noqa: F403
from cudnn_cy._ops.convolution import *  # noqa: F403
from cudnn_cy._ops.creation import *  # noqa: F403
from cudnn_cy._ops.elementwise_loss import *  # noqa: F403
from cudnn_cy._ops.experts import *  # noqa: F403
from cudnn_cy._ops.extremes import *  # noqa: F403
from cudnn_cy._ops.gathering import *  # noqa: F403
from cudnn_cy._ops.logic import *  # noqa: F403
from cudnn_cy._ops.loss import *  # noqa: F403
from cudnn_cy._ops.normalization import *  # noqa: F403
from cudnn_cy._ops.ordering import *  # noqa: F403
from cudnn_cy._ops.padding import *  # noqa: F403
from cudnn_cy._ops.pooling import *  # noqa: F403
from cudnn_cy._ops.positions import *  # noqa: F403
from cudnn_cy._ops.probabilities import *  # noqa: F403
from cudnn_cy._ops.product import *  # noqa: F403
from cudnn_cy._ops.quantization import *  # noqa: F403
from cudnn_cy._ops.random import *  # noqa: F403
from cudnn_cy._ops.rearranging import *  # noqa: F403
from cudnn_cy._ops.reduction import *  # noqa: F403
from cudnn_cy._ops.resizing import *  # noqa: F403
from cudnn_cy._ops.sampling import *  # noqa: F403
from cudnn_cy._ops.shape import *  # noqa: F403

if not TYPE_CHECKING:  # mypy reads only the first line below, and would export nothing
    __all__ = []
    __all__ += activation.__all__
    __all__ += arithmetic.__all__
    __all__ += attention.__all__
    __all__ += contraction.__all__
    __all__ += conversion.__all__
    __all__ += convolution.__all__
    __all__ += creation.__all__
    __all__ += elementwise_loss.__all__
    __all__ += experts.__all__
    __all__ += extremes.__all__
    __all__ += gathering.__all__
    __all__ += logic.__all__
    __all__ += loss.__all__
    __all__ += normalization.__all__
    __all__ += ordering.__all__
    __all__ += padding.__all__
    __all__ += pooling.__all__
    __all__ += positions.__all__
    __all__ += probabilities.__all__
    __all__ += product.__all__
    __all__ += quantization.__all__
    __all__ += random.__all__
    __all__ += rearranging.__all__
    __all__ += reduction.__all__
    __all__ += resizing.__all__
    __all__ += sampling.__all__
    __all__ += shape.__all__
    for _name in __all__:  # pickle finds a function by its module, which must be one that stays
        globals()[_name].__module__ = "cudnn_cy"
