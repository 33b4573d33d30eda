"""The box office's tables."""

from sqlalchemy import CheckConstraint, ForeignKey, Index
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship


class Base(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True)


class Customer(Base):
    __tablename__ = "customers"
    email: Mapped[str] = mapped_column(unique=True)
    password_hash: Mapped[str]


class Show(Base):
    __tablename__ = "shows"
    __table_args__ = (CheckConstraint("seats_left >= 0"),)
    title: Mapped[str]
    seats: Mapped[int]
    seats_left: Mapped[int]


class Booking(Base):
    __tablename__ = "bookings"
    customer_id: Mapped[int] = mapped_column(ForeignKey("customers.id"), index=True)
    show_id: Mapped[int] = mapped_column(ForeignKey("shows.id"), index=True)
    seats: Mapped[int]
    show: Mapped[Show] = relationship(lazy="joined")
    tickets: Mapped[list["Ticket"]] = relationship(lazy="selectin")


class Ticket(Base):
    __tablename__ = "tickets"
    booking_id: Mapped[int] = mapped_column(ForeignKey("bookings.id"), index=True)
    code: Mapped[str]


class Job(Base):
    """Asks a worker to issue a booking's tickets."""

    __tablename__ = "jobs"
    __table_args__ = (Index("jobs_by_status", "status", "id"),)
    booking_id: Mapped[int] = mapped_column(ForeignKey("bookings.id"))
    status: Mapped[str] = mapped_column(default="pending")
