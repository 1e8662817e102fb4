from kernel_image.guest.config import *  # noqa: F403
