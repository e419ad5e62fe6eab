base: yolo
keep: [keypoints]
