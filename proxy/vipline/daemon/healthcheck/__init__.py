"""Finding out which endpoints are dead, for the Services that ask for it. `vipline.resolve` decides what follows."""
