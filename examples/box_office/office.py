"""What the box office does. Each function is one transaction, which is rerun after a conflict."""

import secrets

from models import Booking, Customer, Job, Show, Ticket
from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from quorlite.sqlalchemy import transactional


@transactional
def sign_up(db: Session, email: str, password_hash: str) -> int:
    db.add(customer := Customer(email=email, password_hash=password_hash))
    db.flush()
    return customer.id


@transactional
def find_customer(db: Session, email: str) -> Customer | None:
    return db.scalar(select(Customer).where(Customer.email == email))


@transactional
def add_show(db: Session, title: str, seats: int) -> None:
    db.add(Show(title=title, seats=seats, seats_left=seats))


@transactional
def book(db: Session, customer_id: int, show_id: int, seats: int) -> bool:
    """Take seats if there are enough, and queue the job that issues their tickets."""
    has_room = update(Show).where(Show.id == show_id, Show.seats_left >= seats)
    if not db.scalar(has_room.values(seats_left=Show.seats_left - seats).returning(Show.id)):
        return False
    db.add(booking := Booking(customer_id=customer_id, show_id=show_id, seats=seats))
    db.flush()
    db.add(Job(booking_id=booking.id))
    return True


@transactional
def do_next_job(db: Session) -> bool:
    """Issue one booking's tickets, if any waits. Workers skip each other's jobs."""
    pending = select(Job.id).where(Job.status == "pending").order_by(Job.id).limit(1)
    mine = pending.with_for_update(skip_locked=True).scalar_subquery()
    claim = update(Job).where(Job.id == mine).values(status="done").returning(Job.booking_id)
    if not (booking_id := db.scalar(claim)):
        return False
    seats = db.scalars(select(Booking.seats).where(Booking.id == booking_id)).one()
    db.add_all(Ticket(booking_id=booking_id, code=secrets.token_hex(6)) for _ in range(seats))
    return True


@transactional
def shows_and_bookings(db: Session, customer_id: int | None) -> tuple[list[Show], list[Booking]]:
    own = select(Booking).where(Booking.customer_id == customer_id).order_by(Booking.id)
    return list(db.scalars(select(Show).order_by(Show.id))), list(db.scalars(own))


@transactional
def report(db: Session) -> dict[str, object]:
    sold = func.coalesce(func.sum(Booking.seats), 0).label("sold")
    sales = select(Show.title, Show.seats, Show.seats_left, sold).outerjoin(Booking)
    return {
        "sales": db.execute(sales.group_by(Show.id).order_by(Show.id)).all(),
        "customers": db.scalar(select(func.count(Customer.id))),
        "tickets": db.scalar(select(func.count(Ticket.id))),
        "waiting": db.scalar(select(func.count(Job.id)).where(Job.status == "pending")),
    }
