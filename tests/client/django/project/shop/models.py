from django.db import models
from django.db.models.functions import ExtractYear


class Account(models.Model):
    name = models.CharField(max_length=40, unique=True)
    balance = models.IntegerField(default=0)

    def __str__(self):
        return self.name


class Order(models.Model):
    account = models.ForeignKey(Account, models.CASCADE)
    placed = models.DateTimeField(null=True)
    due = models.DateField(null=True)
    takes = models.DurationField(null=True)
    details = models.JSONField(default=dict)

    class Meta:
        indexes = (models.Index(ExtractYear("due"), name="by_year"),)
