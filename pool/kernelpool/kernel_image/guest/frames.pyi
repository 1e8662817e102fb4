from kernel_image.guest.frames import *  # noqa: F403
