from .base import Recipe as Recipe
from .efficientdet import EfficientDet as EfficientDet
from .retinanet import RetinaNet as RetinaNet
from .spectrogram import Spectrogram as Spectrogram
