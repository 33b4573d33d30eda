from django.contrib import admin
from django.db import transaction
from django.dispatch import Signal
from django.http import HttpResponse
from django.urls import path

from shop.models import Account

# A test does here what another client might, between a view's read and its write.
has_read = Signal()


@transaction.atomic
def deposit(request):
    account = Account.objects.get(name="ada")
    request.session["visits"] = request.session.get("visits", 0) + 1
    account.balance += int(request.FILES["amount"].read())
    has_read.send(None)
    account.save()
    return HttpResponse(f"{account.balance} on visit {request.session['visits']}")


admin.site.register(Account)
urlpatterns = [path("admin/", admin.site.urls), path("deposit", deposit)]
