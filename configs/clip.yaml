# Bicubic crops of 224 and captions of 77 tokens. Pass the tokenizer to jaxinput.load as tokenize=.
recipe: ImageText
