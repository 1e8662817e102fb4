from kernel_image.guest.disk_usage import *  # noqa: F403
