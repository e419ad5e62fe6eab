recipe: FCOS
