-- Each report has rows, in an order that leaves no ties.

SELECT Title, Name FROM Album JOIN Artist USING (ArtistId) ORDER BY AlbumId;

SELECT t.Name, al.Title FROM Track t JOIN Album al USING (AlbumId) JOIN Artist ar USING (ArtistId)
WHERE ar.Name = 'Queen' ORDER BY t.TrackId;

SELECT g.Name, count(*), avg(Milliseconds), min(t.Name), max(Bytes)
FROM Track t, Genre g WHERE t.GenreId = g.GenreId GROUP BY g.GenreId ORDER BY 2 DESC, 1;

SELECT BillingCountry, count(DISTINCT CustomerId), sum(Total) FROM Invoice GROUP BY 1 ORDER BY 1;

SELECT strftime('%Y-%m', InvoiceDate) AS month, count(*), total(Total)
FROM Invoice GROUP BY month HAVING count(*) > 5 ORDER BY month;

SELECT ar.Name, round(sum(l.UnitPrice * l.Quantity), 2) AS revenue
FROM InvoiceLine l JOIN Track t USING (TrackId) JOIN Album al USING (AlbumId)
JOIN Artist ar ON ar.ArtistId = al.ArtistId
GROUP BY ar.ArtistId ORDER BY revenue DESC, ar.Name LIMIT 10 OFFSET 3;

SELECT DISTINCT c.Email FROM Customer c JOIN Invoice i USING (CustomerId)
JOIN InvoiceLine l USING (InvoiceId) JOIN Track t USING (TrackId) JOIN Genre g USING (GenreId)
WHERE g.Name = 'Jazz' AND c.Country IN ('Canada', 'France') ORDER BY 1;

SELECT e.LastName, m.Name, count(*)
FROM Employee e, Customer c, Invoice i, InvoiceLine l, Track t, MediaType m
WHERE c.SupportRepId = e.EmployeeId AND i.CustomerId = c.CustomerId AND l.InvoiceId = i.InvoiceId
AND t.TrackId = l.TrackId AND m.MediaTypeId = t.MediaTypeId GROUP BY 1, 2 ORDER BY 1, 2;

SELECT ar.Name FROM Artist ar LEFT JOIN Album al USING (ArtistId)
WHERE al.AlbumId IS NULL ORDER BY ar.ArtistId;

SELECT p.PlaylistId, p.Name, count(t.TrackId), sum(t.Milliseconds) / 60000
FROM Playlist p LEFT JOIN PlaylistTrack pt USING (PlaylistId)
LEFT JOIN Track t ON t.TrackId = pt.TrackId AND t.Composer IS NOT NULL GROUP BY 1 ORDER BY 1;

SELECT e.LastName, boss.LastName FROM Employee e
LEFT JOIN Employee boss ON boss.EmployeeId = e.ReportsTo ORDER BY e.EmployeeId;

SELECT e.EmployeeId, c.CustomerId FROM Employee e FULL JOIN Customer c ON c.City = e.City
ORDER BY 1, 2;

SELECT g.Name, count(t.TrackId) FROM Track t
RIGHT JOIN Genre g ON g.GenreId = t.GenreId AND t.UnitPrice > 1 GROUP BY 1 ORDER BY 1;

SELECT * FROM Invoice NATURAL JOIN InvoiceLine WHERE Total > 20 ORDER BY InvoiceLineId;

SELECT count(*) FROM Track WHERE TrackId NOT IN (SELECT TrackId FROM InvoiceLine);

SELECT (SELECT count(*) FROM Artist WHERE Name NOT IN (SELECT Composer FROM Track)),
(SELECT count(*) FROM Artist WHERE Name IN (SELECT Composer FROM Track));

SELECT Title FROM Album al WHERE EXISTS (
    SELECT 1 FROM Track t WHERE t.AlbumId = al.AlbumId AND t.Milliseconds > 1500000
) ORDER BY AlbumId;

SELECT LastName, (SELECT max(Total) FROM Invoice i WHERE i.CustomerId = c.CustomerId)
FROM Customer c WHERE Country = 'Brazil' ORDER BY CustomerId;

SELECT a.TrackId, b.TrackId FROM Track a JOIN Track b ON a.Name = b.Name AND a.TrackId < b.TrackId
ORDER BY 1, 2;

SELECT t.Name, Milliseconds FROM Track t JOIN PlaylistTrack pt USING (TrackId)
WHERE pt.PlaylistId = 5 ORDER BY Milliseconds DESC, TrackId LIMIT 7;

WITH sales AS (
    SELECT BillingCountry AS country, GenreId, count(*) AS sold
    FROM Invoice JOIN InvoiceLine USING (InvoiceId) JOIN Track USING (TrackId) GROUP BY 1, 2
), ranked AS (SELECT *, rank() OVER (PARTITION BY country ORDER BY sold DESC) AS place FROM sales)
SELECT country, Name, sold FROM ranked JOIN Genre USING (GenreId) WHERE place = 1 ORDER BY 1, 2;

SELECT InvoiceId, sum(Total) OVER (PARTITION BY CustomerId ORDER BY InvoiceDate, InvoiceId),
lag(InvoiceDate) OVER (PARTITION BY CustomerId ORDER BY InvoiceId)
FROM Invoice JOIN Customer USING (CustomerId) WHERE Country = 'India' ORDER BY 1;

WITH RECURSIVE chain (id, path) AS (
    SELECT EmployeeId, LastName FROM Employee WHERE ReportsTo IS NULL
    UNION ALL
    SELECT EmployeeId, path || '/' || LastName FROM Employee JOIN chain ON ReportsTo = id
) SELECT * FROM chain ORDER BY path;

SELECT City FROM Customer UNION SELECT City FROM Employee
EXCEPT SELECT BillingCity FROM Invoice WHERE Total > 15 ORDER BY 1;

SELECT json_object('album', Title, 'tracks', count(*), 'bytes', sum(Bytes))
FROM Album JOIN Track USING (AlbumId) WHERE Title LIKE '%live%' GROUP BY AlbumId ORDER BY AlbumId;

SELECT AlbumId, group_concat(Name, ' | ')
FROM (SELECT AlbumId, Name FROM Track WHERE AlbumId <= 5 ORDER BY AlbumId, TrackId)
GROUP BY AlbumId ORDER BY 1;
