"""Images with masks, for segmentation."""
