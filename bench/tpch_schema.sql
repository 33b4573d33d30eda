-- Orders and their lines are sharded together, and the tables that describe them are on every node.
-- One SQLite gets the same statements, without the WITH.
CREATE TABLE region (r_regionkey INTEGER PRIMARY KEY, r_name TEXT, r_comment TEXT)
  WITH (replicas = 'all');
CREATE TABLE nation (n_nationkey INTEGER PRIMARY KEY, n_name TEXT, n_regionkey INT, n_comment TEXT)
  WITH (replicas = 'all');
CREATE TABLE supplier (
  s_suppkey INTEGER PRIMARY KEY, s_name TEXT, s_address TEXT, s_nationkey INT, s_phone TEXT,
  s_acctbal REAL, s_comment TEXT
) WITH (replicas = 'all');
CREATE TABLE customer (
  c_custkey INTEGER PRIMARY KEY, c_name TEXT, c_address TEXT, c_nationkey INT, c_phone TEXT,
  c_acctbal REAL, c_mktsegment TEXT, c_comment TEXT
) WITH (replicas = 'all');
CREATE TABLE part (
  p_partkey INTEGER PRIMARY KEY, p_name TEXT, p_mfgr TEXT, p_brand TEXT, p_type TEXT, p_size INT,
  p_container TEXT, p_retailprice REAL, p_comment TEXT
) WITH (replicas = 'all');
CREATE TABLE partsupp (
  ps_partkey INT, ps_suppkey INT, ps_availqty INT, ps_supplycost REAL, ps_comment TEXT,
  PRIMARY KEY (ps_partkey, ps_suppkey)
) WITH (shard_key = 'ps_partkey');
CREATE TABLE orders (
  o_orderkey INTEGER PRIMARY KEY, o_custkey INT, o_orderstatus TEXT, o_totalprice REAL,
  o_orderdate TEXT, o_orderpriority TEXT, o_clerk TEXT, o_shippriority INT, o_comment TEXT
);
CREATE TABLE lineitem (
  l_orderkey INT, l_partkey INT, l_suppkey INT, l_linenumber INT, l_quantity REAL,
  l_extendedprice REAL, l_discount REAL, l_tax REAL, l_returnflag TEXT, l_linestatus TEXT,
  l_shipdate TEXT, l_commitdate TEXT, l_receiptdate TEXT, l_shipinstruct TEXT, l_shipmode TEXT,
  l_comment TEXT, PRIMARY KEY (l_orderkey, l_linenumber)
) WITH (shard_key = 'l_orderkey');

-- The foreign keys that lead no primary key.
CREATE INDEX nation_by_region ON nation (n_regionkey);
CREATE INDEX supplier_by_nation ON supplier (s_nationkey);
CREATE INDEX customer_by_nation ON customer (c_nationkey);
CREATE INDEX partsupp_by_supplier ON partsupp (ps_suppkey);
CREATE INDEX orders_by_customer ON orders (o_custkey);
CREATE INDEX lineitem_by_part ON lineitem (l_partkey, l_suppkey);
CREATE INDEX lineitem_by_supplier ON lineitem (l_suppkey);
