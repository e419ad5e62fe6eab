recipe: SSD
