"""The example site with its static files, since no web server stands in front of it."""

from django.conf import settings
from whitenoise import WhiteNoise

from example_project.wsgi import application as site

application = WhiteNoise(site, root=settings.STATIC_ROOT, prefix=settings.STATIC_URL)
