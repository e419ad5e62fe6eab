recipe: CenterNet
