"""What a change of frontends means for each Service."""
