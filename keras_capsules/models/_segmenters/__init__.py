"""Models that give each pixel or voxel a class."""
