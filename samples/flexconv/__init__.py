"""A small Flex-Convolution classifier, trained on generated shapes."""
