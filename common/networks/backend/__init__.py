"""What each kind of device needs for speed and accuracy. The layers call it, so that no network has to."""
