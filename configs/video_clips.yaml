# A 112 x 112 crop of every stored frame, divided by 255.
recipe: VideoClips
