"""From a file to the input of a network: decoding, preprocessing, augmentation and a cache."""
