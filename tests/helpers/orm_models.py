"""A small schema for the tests of the SQLAlchemy dialects."""

from sqlalchemy import ForeignKey, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "account"
    id: Mapped[int] = mapped_column(primary_key=True)
    balance: Mapped[int] = mapped_column(default=0)
    entries: Mapped[list["Entry"]] = relationship(cascade="all, delete", passive_deletes=True)


class Entry(Base):
    __tablename__ = "entry"
    id: Mapped[int] = mapped_column(primary_key=True)
    account_id: Mapped[int] = mapped_column(
        ForeignKey("account.id", ondelete="CASCADE"), index=True
    )


BALANCES = select(Account.balance).order_by(Account.id)


def balances(engine):
    with engine.connect() as connection:
        return connection.scalars(BALANCES).all()


def open_accounts(engine):
    with engine.begin() as connection:
        Base.metadata.create_all(connection)
        connection.execute(
            Account.__table__.insert(), [{"id": n, "balance": 10} for n in (1, 2, 3)]
        )


def url_of(node_url, query="", scheme="quorlite"):
    return f"{scheme}://{node_url.partition('://')[2]}{query}"
