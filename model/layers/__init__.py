"""The parts that layers are built from: mixers and feed-forward layers. Each declares its weights as it uses them."""
