import json
import os

DATABASES = json.loads(os.environ.get("SHOP_DATABASES", '{"default": {}}'))
DATABASES = {alias: {"ENGINE": "quorlite.django", **entry} for alias, entry in DATABASES.items()}
CONTRIB = ("admin", "auth", "contenttypes", "sessions", "messages")
INSTALLED_APPS = [*(f"django.contrib.{app}" for app in CONTRIB), "shop"]
MIDDLEWARE = [
    "quorlite.django.RerunMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": PROCESSORS},
    }
]
ALLOWED_HOSTS = ["testserver"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
ROOT_URLCONF = "shop.urls"
SECRET_KEY = "only for tests"
STATIC_URL = "static/"
TIME_ZONE = "Europe/Berlin"
