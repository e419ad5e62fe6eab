# The early reader: fit the long side and pad, with no crop.
base: retinanet
resize: fit
