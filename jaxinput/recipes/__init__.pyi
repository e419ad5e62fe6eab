from .base import Recipe as Recipe
from .classification import Classification as Classification
from .efficientdet import EfficientDet as EfficientDet
from .mask_rcnn import MaskRCNN as MaskRCNN
from .retinanet import RetinaNet as RetinaNet
from .spectrogram import Spectrogram as Spectrogram
from .ssd import SSD as SSD
from .video_clips import VideoClips as VideoClips
